/* What a sequence is in each layout. */
#pragma once

#include "common/data/loader.h"

typedef struct {
    int64_t first;    /* token of the corpus */
    int64_t length;   /* in tokens: at most T in pad, else T + 1 */
    int64_t last;     /* where the final token comes from: in pad, the document's end */
    int64_t document; /* of the first token; not set in stream */
    int64_t cuts;     /* in pack, the documents that start after the first token */
} lm_sequence;

/* Zeroed means closed. */
typedef struct {
    lm_corpus *corpus;
    lm_layout layout; /* resolved */
    int64_t max_length, vocab_size;
    int64_t count;   /* of sequences */
    int32_t *ids;    /* [T + 1] */
    int64_t *starts; /* [T + 1] */
} lm_sequence_reader;

/* Refuses a layout that the corpus cannot give, and an index whose highest id is beyond the vocabulary. */
LM_CHECKED lm_status lm_sequence_reader_open(lm_sequence_reader *reader, lm_corpus *corpus, const lm_loader_spec *spec,
                                             lm_error *err);
void lm_sequence_reader_close(lm_sequence_reader *reader);

/* Sequence `number` in file order. Reads offsets, but no tokens. */
LM_CHECKED lm_status lm_sequence_locate(lm_sequence_reader *reader, lm_sequence *sequence, int64_t number,
                                        lm_error *err);

static inline int64_t lm_sequence_positions(const lm_sequence *sequence) {
    return sequence->length - 1 - sequence->cuts;
}

/* Fills reader->ids, and refuses an id beyond the vocabulary. */
LM_CHECKED lm_status lm_sequence_read(lm_sequence_reader *reader, const lm_sequence *sequence, lm_error *err);

/* Reads the sequence likewise, and adds its sequences to a batch that has room for its positions. `index` is the
 * sequence's in the endless sequence. */
LM_CHECKED lm_status lm_sequence_append(lm_sequence_reader *reader, lm_batch *batch, const lm_sequence *sequence,
                                        int64_t index, lm_error *err);
