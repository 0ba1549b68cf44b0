#include "tokenize/batch.h"

#include <stdlib.h>

typedef struct {
    lm_tokenize_batch *batch;
    lm_encoder *encoder;
    int32_t end_id;
} encoding;

static lm_status add_document(void *context, lm_span text, lm_error *err) {
    const encoding *job = context;
    lm_tokenize_batch *batch = job->batch;
    lm_ids *ids = &batch->ids;
    int64_t first = ids->count, index = batch->found.documents;
    LM_TRY(lm_encode_document(ids, job->encoder, text, job->end_id, err));
    batch->documents = lm_grow(batch->documents, &batch->document_capacity, index + 1, sizeof *batch->documents);
    batch->documents[index] = (lm_document_size){ids->count - first, text.bytes};
    batch->text_bytes += text.bytes;
    return LM_OK;
}

lm_status lm_tokenize_batch_encode(lm_tokenize_batch *batch, const lm_tokenize_work *work, lm_encoder *encoder,
                                   lm_record *record, lm_error *err) {
    encoding job = {batch, encoder, work->files->special[LM_TOKEN_EOS].id};
    batch->found = (lm_findings){0};
    batch->ids.count = batch->text_bytes = 0;
    return lm_chunk_visit(&batch->found, &batch->chunk, record, work->reading, add_document, &job, err);
}

lm_status lm_tokenize_batch_write(const lm_tokenize_batch *batch, lm_token_writer *writer, lm_error *err) {
    const int32_t *ids = batch->ids.data;
    for (int64_t i = 0; i < batch->found.documents; i++) {
        LM_TRY(lm_token_writer_add(writer, ids, batch->documents[i].tokens, batch->documents[i].text_bytes, err));
        ids += batch->documents[i].tokens;
    }
    return LM_OK;
}

void lm_tokenize_batch_free(lm_tokenize_batch *batch) {
    lm_chunk_free(&batch->chunk);
    free(batch->ids.data);
    free(batch->documents);
    *batch = (lm_tokenize_batch){0};
}
