/* This module cuts a corpus into the sequences of a layout, and reads them. T is the sequence length. */
#pragma once

#include "common/data/loader.h"

typedef struct {
    int64_t first;    /* The sequence starts at this token of the corpus. */
    int64_t length;   /* It has at most T tokens in pad, and otherwise T + 1. */
    int64_t last;     /* Its final token lies here. In pad that is the document's end token. */
    int64_t document; /* This document has the first token. The stream layout leaves it 0. */
    int64_t cuts;     /* In pack, this many documents start after the first token. */
} lm_sequence;

/* A zeroed reader is closed. */
typedef struct {
    lm_corpus *corpus;
    lm_layout layout; /* It is never LM_LAYOUT_DEFAULT. */
    int64_t max_length, vocab_size;
    int64_t count;   /* The corpus has this many sequences. */
    int32_t *ids;    /* [T + 1] */
    int64_t *starts; /* [T + 1] */
} lm_sequence_reader;

/* This refuses a layout that the corpus cannot give, and an index whose highest id is beyond the vocabulary. */
LM_CHECKED lm_status lm_sequence_reader_open(lm_sequence_reader *reader, lm_corpus *corpus, const lm_loader_spec *spec,
                                             lm_error *err);
void lm_sequence_reader_close(lm_sequence_reader *reader);

/* This finds sequence `number` in file order. It reads offsets, but no tokens. */
LM_CHECKED lm_status lm_sequence_locate(lm_sequence_reader *reader, lm_sequence *sequence, int64_t number,
                                        lm_error *err);

static inline int64_t lm_sequence_positions(const lm_sequence *sequence) {
    return sequence->length - 1 - sequence->cuts;
}

/* This fills reader->ids, and refuses an id beyond the vocabulary. */
LM_CHECKED lm_status lm_sequence_read(lm_sequence_reader *reader, const lm_sequence *sequence, lm_error *err);

/* This reads the sequence, and appends its segments to a batch that can hold its positions. `index` is the sequence's
 * index in the endless order. */
LM_CHECKED lm_status lm_sequence_append(lm_sequence_reader *reader, lm_batch *batch, const lm_sequence *sequence,
                                        int64_t index, lm_error *err);
