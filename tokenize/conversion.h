/* One input on its way to a token file. One thread may read a batch of it while another writes an earlier one. */
#pragma once

#include "common/documents/reader.h"
#include "tokenize/batch.h"

/* Start from zero with the first two set. */
typedef struct {
    const lm_tokenize_work *work;
    lm_planned_file *file;
    /* The reading side. The origin is for the writer of the last batch. */
    lm_reader reader;
    lm_token_origin origin;
    /* The writing side. */
    lm_token_writer *writer;
    lm_findings found;
    int64_t text_bytes, tokens;
} lm_conversion;

/* *file_bytes is how much of the file that took. The last batch, or a failure, closes the input. */
LM_CHECKED lm_status lm_conversion_read(lm_tokenize_batch *batch, int64_t *file_bytes, lm_conversion *conversion,
                                        lm_error *err);

/* The batches come in the order read. `status` is that of the batch's reading and encoding, with its message in `err`.
 * After the last batch the output is published, or the input skipped, and the planned file has its counts. */
LM_CHECKED lm_status lm_conversion_write(lm_conversion *conversion, const lm_tokenize_batch *batch, lm_status status,
                                         lm_error *err);

/* Leaves nothing on disk that was not published. */
void lm_conversion_close(lm_conversion *conversion);
