#include "tokenize/conversion.h"

#include "tokenize/ownership.h"
#include "tokenize/rerun.h"

lm_status lm_conversion_read(lm_tokenize_batch *batch, int64_t *file_bytes, lm_conversion *conversion, lm_error *err) {
    lm_reader *reader = &conversion->reader;
    lm_token_origin *origin = &conversion->origin;
    const lm_tokenize_work *work = conversion->work;
    lm_status status =
        reader->source ? LM_OK : lm_reader_open(reader, conversion->file->input->path, work->reading, err);
    if (!status) status = lm_reader_next(&batch->chunk, reader, err);
    *file_bytes = status ? 0 : lm_source_position(reader->source) - origin->input_bytes;
    origin->input_bytes += *file_bytes;
    if (!status && batch->chunk.is_last) {
        origin->input_checksum = lm_source_checksum(reader->source);
        origin->settings = lm_settings_hash(work, batch->chunk.form);
        conversion->file->form = batch->chunk.form;
    }
    if (status || batch->chunk.is_last) lm_reader_close(reader);
    return status;
}

static lm_status publish(lm_conversion *conversion, lm_error *err) {
    lm_flaws flaws = conversion->found.flaws;
    lm_token_origin origin = conversion->origin;
    origin.replaced = flaws.replaced;
    origin.skipped_records = flaws.skipped_records;
    origin.skipped_bytes = flaws.skipped_bytes;
    origin.cut_short = flaws.cut_files;
    origin.input_path = lm_recorded_input_path(conversion->file);
    LM_TRY(lm_check_tokens_replaceable(conversion->file, conversion->work, err)); /* Another may have arrived since. */
    LM_TRY(lm_token_writer_publish(conversion->writer, &origin, err));
    conversion->file->counts =
        (lm_text_counts){1, conversion->found.documents, conversion->text_bytes, conversion->tokens, flaws};
    return LM_OK;
}

lm_status lm_conversion_write(lm_conversion *conversion, const lm_tokenize_batch *batch, lm_status status,
                              lm_error *err) {
    const lm_tokenize_work *work = conversion->work;
    const lm_chunk *chunk = &batch->chunk;
    if (!status) {
        lm_findings_add(&conversion->found, &batch->found);
        conversion->text_bytes += batch->text_bytes;
        conversion->tokens += batch->ids.count;
        status = lm_chunk_check_encoding(chunk, &conversion->found, chunk->is_last, err);
        if (!status && chunk->is_last)
            status = lm_findings_conclude(&conversion->found, chunk->name, chunk->is_cut ? &chunk->cut : NULL, err);
    }
    if (status) return lm_drop_input(&conversion->file->counts.flaws, status, work->reading, err);

    if (!conversion->writer)
        LM_TRY(lm_token_writer_open(&conversion->writer, conversion->file->bin, work->token_bytes, work->files, err));
    LM_TRY(lm_tokenize_batch_write(batch, conversion->writer, err));
    return chunk->is_last ? publish(conversion, err) : LM_OK;
}

void lm_conversion_close(lm_conversion *conversion) {
    lm_reader_close(&conversion->reader);
    lm_token_writer_close(conversion->writer);
    conversion->writer = NULL;
}
