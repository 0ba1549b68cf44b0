#include "tokenize/batch.h"

#include <stdlib.h>

#include "common/base/log.h"

enum { BATCH_BYTES = 256 << 10 }; /* stays in a core's cache from inflation to ids */

lm_status lm_batch_read(lm_batch *batch, lm_source *source, lm_text *carry, lm_error *err) {
    lm_text *lines = &batch->lines;
    lm_span carried = lm_text_span(carry);
    lines->bytes = carry->bytes = 0;
    lm_text_append(lines, carried.data, carried.bytes);
    int64_t position = source->position;
    const uint8_t *newline = NULL;
    /* A line over the limit is cut off here, and refused when its number is known. */
    while (!newline && !source->ended && lines->bytes <= LM_MAX_RECORD_BYTES) {
        int64_t searched = lines->bytes;
        LM_TRY(lm_source_read(source, lines, BATCH_BYTES, err));
        newline = memrchr(lines->data + searched, '\n', (size_t)(lines->bytes - searched));
    }
    if (newline && !source->ended) {
        int64_t whole = newline + 1 - lines->data;
        lm_text_append(carry, lines->data + whole, lines->bytes - whole);
        lines->bytes = whole;
    }
    batch->tally = (lm_tally){.file_bytes = source->position - position};
    return LM_OK;
}

static lm_status add_document(lm_batch *batch, lm_encoder *encoder, int32_t end_id, lm_error *err) {
    lm_ids *ids = &batch->ids;
    lm_span text = lm_text_span(&batch->record.text);
    int64_t first = ids->count, index = batch->tally.documents;
    LM_TRY(lm_encode(ids, encoder, text, err));
    if (ids->count == first || ids->data[ids->count - 1] != end_id) lm_ids_push(ids, end_id);

    batch->documents = lm_grow(batch->documents, &batch->document_capacity, index + 1, sizeof *batch->documents);
    batch->documents[index] = (lm_document_size){ids->count - first, text.bytes};
    lm_tally_add(&batch->tally, &(lm_tally){.documents = 1,
                                            .text_bytes = text.bytes,
                                            .tokens = ids->count - first,
                                            .replaced = batch->record.replaced});
    return LM_OK;
}

lm_status lm_batch_encode(lm_batch *batch, lm_encoder *encoder, int32_t end_id, lm_error *err) {
    lm_span lines = lm_text_span(&batch->lines);
    batch->ids.count = 0;
    batch->record.field = "text";
    for (int64_t start = 0, end; start < lines.bytes; start = end + 1) {
        const uint8_t *newline = memchr(lines.data + start, '\n', (size_t)(lines.bytes - start));
        end = newline ? newline - lines.data : lines.bytes;
        batch->tally.lines++;
        if (end - start > LM_MAX_RECORD_BYTES)
            return lm_refuse(err, "column %d: the record is longer than the limit of %s; split the document",
                             LM_MAX_RECORD_BYTES + 1, lm_bytes_text(LM_MAX_RECORD_BYTES).text);
        LM_TRY(lm_record_scan(&batch->record, lm_span_part(lines, start, end), err));
        if (!batch->record.blank) LM_TRY(add_document(batch, encoder, end_id, err));
    }
    return LM_OK;
}

lm_status lm_batch_write(const lm_batch *batch, lm_token_writer *writer, lm_error *err) {
    const int32_t *ids = batch->ids.data;
    for (int64_t i = 0; i < batch->tally.documents; i++) {
        LM_TRY(lm_token_writer_add(writer, ids, batch->documents[i].tokens, batch->documents[i].text_bytes, err));
        ids += batch->documents[i].tokens;
    }
    return LM_OK;
}

void lm_batch_free(lm_batch *batch) {
    free(batch->lines.data);
    free(batch->record.text.data);
    free(batch->ids.data);
    free(batch->documents);
    *batch = (lm_batch){0};
}

void lm_tally_add(lm_tally *sum, const lm_tally *part) {
    sum->file_bytes += part->file_bytes;
    sum->lines += part->lines;
    sum->documents += part->documents;
    sum->text_bytes += part->text_bytes;
    sum->tokens += part->tokens;
    sum->replaced += part->replaced;
}
