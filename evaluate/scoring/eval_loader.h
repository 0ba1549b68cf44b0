/* The evaluation's loader cuts the start of a corpus into requests: the sequences of a layout, or sliding windows.
 *
 * Windows go over each document, or in the stream layout over all tokens as one text. The first has the text's first
 * max_length targets. Each later one has the next `stride`, after as much context as max_length allows. A document that
 * does not open with the start token is given the end token before it, as it would have in a stream, so that its first
 * token is scored too. */
#pragma once

#include "common/data/coverage.h"
#include "common/data/sequences.h"
#include "evaluate/scoring/scorer.h"

typedef struct {
    lm_layout layout; /* A loader needs it resolved. Pad stands for windows over documents too. */
    int64_t max_length;
    int64_t stride;      /* It is 0 for a layout's sequences. */
    int64_t max_tokens;  /* The evaluation ends once it has this many targets. */
    int64_t legacy_rows; /* A batch of the papers' loop has this many sequences. 0 turns it off. */
    int64_t vocab_size;
} lm_eval_spec;

typedef struct {
    int64_t sequence;
    int64_t documents;   /* This many have been begun. */
    bool has_unscored;   /* Those documents have an unscored token other than a start token. */
    int64_t first, last; /* The windows go over these tokens of the corpus. */
    int64_t given;       /* It is 1 if the end token is put before that text, and otherwise 0. */
    int64_t reached;     /* This is the last token that has been a target. */
} lm_eval_cursor;

/* A zeroed loader is closed. A window counts as a sequence. */
typedef struct {
    lm_eval_spec spec;
    lm_corpus *corpus;
    /* These are the fewest sequences that hold max_tokens targets. Windows over a document go on to its end. */
    int64_t sequences;
    int64_t targets;        /* Those sequences have this many targets. */
    bool stops_early;       /* The corpus has more sequences. */
    int64_t legacy_end;     /* The papers' loop takes this many sequences, which may be more or fewer. */
    bool legacy_lacks_data; /* The papers' loop would go on past the last document. */
    /* The scored documents have this many bytes. It is 0 unless every token of their text is a target. */
    int64_t text_bytes;
    int64_t positions, max_seqlen; /* These cover all requests. */

    lm_sequence_reader reader;
    lm_batch segments; /* These are the segments of the current sequence. */
    int32_t start_id, end_id;
    lm_eval_cursor at;
} lm_eval_loader;

/* This reads the sequences once, so that bad data is named before any work. The caller closes it in any case. */
LM_CHECKED lm_status lm_eval_loader_open(lm_eval_loader *loader, lm_corpus *corpus, lm_eval_spec spec, lm_error *err);
void lm_eval_loader_close(lm_eval_loader *loader);

/* This replaces the requests by those of the next `sequences` sequences, or of more if they have no target. There are
 * none after the last. */
LM_CHECKED lm_status lm_eval_loader_next(lm_eval_requests *requests, lm_eval_loader *loader, int64_t sequences,
                                         lm_error *err);

/* This resolves spec->layout, and measures the fraction of the corpus that it uses. Where the default layout would lose
 * most of the tokens, the run that made the model decides. If it does not, the default is refused. */
LM_CHECKED lm_status lm_eval_spec_choose_layout(lm_eval_spec *spec, lm_coverage *coverage, lm_corpus *corpus,
                                                const lm_model_source *model, lm_error *err);
