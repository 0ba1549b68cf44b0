/* What a row is in each layout. */
#pragma once

#include "common/data/loader.h"

typedef struct {
    int64_t first;    /* token of the corpus */
    int64_t length;   /* in tokens: at most T in pad, else T + 1 */
    int64_t last;     /* where the final token comes from: in pad, the document's end */
    int64_t document; /* of the first token; not set in stream */
    int64_t cuts;     /* in pack, the documents that start after the first token */
} lm_row;

/* Zeroed means closed. */
typedef struct {
    lm_corpus *corpus;
    lm_layout layout; /* resolved */
    int64_t max_length, vocab_size;
    int64_t count;   /* of rows */
    int32_t *ids;    /* [T + 1] */
    int64_t *starts; /* [T + 1] */
} lm_rows;

/* Refuses a layout that the corpus cannot give, and an index whose highest id is beyond the vocabulary. */
LM_CHECKED lm_status lm_rows_open(lm_rows *rows, lm_corpus *corpus, const lm_loader_spec *spec, lm_error *err);
void lm_rows_close(lm_rows *rows);

/* Row `number` in file order. Reads offsets, but no tokens. */
LM_CHECKED lm_status lm_rows_locate(lm_rows *rows, lm_row *row, int64_t number, lm_error *err);

static inline int64_t lm_row_positions(const lm_row *row) {
    return row->length - 1 - row->cuts;
}

/* Fills rows->ids, and refuses an id beyond the vocabulary. */
LM_CHECKED lm_status lm_rows_read(lm_rows *rows, const lm_row *row, lm_error *err);

/* Reads the row likewise, and adds its sequences to a batch that has room for its positions. `index` is the row's in
 * the endless sequence. */
LM_CHECKED lm_status lm_rows_append(lm_rows *rows, lm_batch *batch, const lm_row *row, int64_t index, lm_error *err);
