/* A batch is the unit of work: a chunk of one input, and the tokens that it becomes. */
#pragma once

#include "common/documents/chunk.h"
#include "common/formats/token_writer.h"
#include "tokenize/plan.h"

typedef struct {
    int64_t tokens, text_bytes;
} lm_document_size;

/* A batch starts zeroed, and is reused. */
typedef struct {
    lm_chunk chunk;
    lm_findings found;
    lm_ids ids;
    lm_document_size *documents;
    int64_t document_capacity, text_bytes;
} lm_tokenize_batch;

/* `record` is the thread's scratch. */
LM_CHECKED lm_status lm_tokenize_batch_encode(lm_tokenize_batch *batch, const lm_tokenize_work *work,
                                              lm_encoder *encoder, lm_record *record, lm_error *err);
LM_CHECKED lm_status lm_tokenize_batch_write(const lm_tokenize_batch *batch, lm_token_writer *writer, lm_error *err);
void lm_tokenize_batch_free(lm_tokenize_batch *batch);
