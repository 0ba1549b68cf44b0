#include "common/documents/chunk.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/base/log.h"

static bool is_blank(uint8_t byte) {
    return byte == ' ' || byte == '\t' || byte == '\n';
}

/* This returns the text without a byte-order mark, and without the blank lines and the line ends at both ends. */
static lm_span without_margins(lm_span text) {
    int64_t start = text.bytes >= 3 && memcmp(text.data, "\xef\xbb\xbf", 3) == 0 ? 3 : 0, end = text.bytes, at;
    for (at = start; at < end && is_blank(text.data[at]); at++)
        if (text.data[at] == '\n') start = at + 1;
    if (at == end) return lm_span_part(text, end, end);
    for (at = end - 1; is_blank(text.data[at]); at--)
        if (text.data[at] == '\n') end = at;
    return lm_span_part(text, start, end);
}

static lm_span bytes_of(const lm_chunk *chunk, const lm_frame *frame) {
    return (lm_span){chunk->bytes.data + frame->start, frame->bytes};
}

const char *lm_chunk_line_word(const lm_chunk *chunk) {
    return chunk->form == LM_FORM_ROWS ? "row" : "line";
}

lm_path lm_chunk_encoding_advice(const lm_chunk *chunk) {
    if (chunk->form == LM_FORM_ROWS)
        return lm_path_of("decode its text from its own encoding, and write the file again");
    return lm_iconv_advice(chunk->path, chunk->compression);
}

/* A row's string is a document as it stands, even if it is empty, as in JSON. */
static lm_status decode_row(lm_record *record, const lm_frame *frame, lm_span bytes, lm_error *err) {
    if (frame->is_null)
        return lm_refuse(err, "\"%s\" is null; remove the row, or skip it with --skip_bad", record->field);
    lm_status status = lm_decode_plain_text(record, bytes, err);
    record->blank = false;
    return status ? lm_refuse(err, "invalid UTF-8; mend the text, or drop --strict to make it U+FFFD") : LM_OK;
}

static lm_status decode_json(lm_record *record, const lm_chunk *chunk, lm_span bytes, lm_error *err) {
    lm_status status = lm_record_scan(record, bytes, err);
    if (!status || !lm_has_foreign_backslash(bytes)) return status;
    return lm_refuse(err, "the text is not UTF-8; %s", lm_chunk_encoding_advice(chunk).text);
}

static lm_status decode(lm_record *record, const lm_chunk *chunk, const lm_frame *frame, lm_error *err) {
    record->fault = 0;
    if (frame->bytes > LM_MAX_RECORD_BYTES)
        return lm_refuse(err, "the record is longer than the limit of %s; split the document%s",
                         lm_bytes_text(LM_MAX_RECORD_BYTES).text,
                         chunk->form == LM_FORM_JSON_ARRAY ? ", or mend its quotes and brackets" : "");
    lm_span bytes = bytes_of(chunk, frame);
    if (chunk->form == LM_FORM_ROWS) return decode_row(record, frame, bytes, err);
    if (chunk->form != LM_FORM_TEXT) return decode_json(record, chunk, bytes, err);
    lm_span text = without_margins(bytes);
    lm_status status = lm_decode_plain_text(record, text, err);
    record->fault += text.data - bytes.data;
    return status;
}

static void add_location(lm_error *err, const lm_chunk *chunk, const lm_frame *frame, int64_t fault) {
    int64_t line = frame->line, column = frame->column;
    if (chunk->form == LM_FORM_ROWS) {
        lm_error_set(err, "%s: row %" PRId64 ": %s", chunk->name, line, err->message);
        return;
    }
    for (int64_t i = 0; i < fault; i++) {
        bool ends_line = chunk->bytes.data[frame->start + i] == '\n';
        line += ends_line;
        column = ends_line ? 1 : column + 1;
    }
    lm_error_set(err, "%s: line %" PRId64 ", column %" PRId64 ": %s", chunk->name, line, column, err->message);
}

lm_status lm_chunk_visit(lm_findings *found, const lm_chunk *chunk, lm_record *record, const lm_reading *reading,
                         lm_document_use *use, void *context, lm_error *err) {
    *record = (lm_record){.field = reading->text_field,
                          .strict = reading->strict,
                          .in_array = chunk->form == LM_FORM_JSON_ARRAY,
                          .takes_string = chunk->takes_strings,
                          .text = record->text};
    for (int64_t i = 0; i < chunk->frame_count; i++) {
        const lm_frame *frame = &chunk->frames[i];
        lm_status status = decode(record, chunk, frame, err);
        if (!status && record->blank) continue;
        if (!status) status = use(context, lm_text_span(&record->text), err);
        if (!status || status == LM_STOPPED) {
            found->documents++;
            found->flaws.replaced += record->replaced;
            lm_encoding_count(&found->encoding, record,
                              chunk->form == LM_FORM_ROWS ? NULL : bytes_of(chunk, frame).data, frame->line);
        }
        if (!status) continue;
        add_location(err, chunk, frame, record->fault);
        if (status != LM_BAD_INPUT || !reading->skip_bad) return status;
        if (found->flaws.skipped_records++ == 0) found->first_skip = *err;
        found->flaws.skipped_bytes += frame->bytes;
    }
    if (chunk->is_cut && !reading->skip_bad) return lm_refuse(err, "%s", chunk->cut.message);
    found->flaws.cut_files += chunk->is_cut;
    return LM_OK;
}

lm_status lm_chunk_check_encoding(const lm_chunk *chunk, const lm_findings *found, bool ends, lm_error *err) {
    if (!ends && found->encoding.text_bytes < LM_ENCODING_SAMPLE_BYTES) return LM_OK;
    return lm_check_encoding(&found->encoding, chunk->name, lm_chunk_line_word(chunk),
                             lm_chunk_encoding_advice(chunk).text, err);
}

lm_status lm_chunk_conclude(const lm_chunk *last, const lm_findings *found, bool may_be_empty, lm_error *err) {
    if (found->documents > 0 || may_be_empty) {
        lm_findings_log(found, last->is_cut ? &last->cut : NULL);
        return LM_OK;
    }
    if (found->flaws.skipped_records > 0) return lm_refuse(err, "%s", found->first_skip.message);
    if (last->is_cut) return lm_refuse(err, "%s", last->cut.message);
    if (last->form == LM_FORM_ROWS)
        return lm_refuse(err, "%s: the file has no rows; leave it out, or give --skip_bad", last->name);
    return lm_refuse(err, "%s: line 1: the file is empty or blank; download it again, or leave it out", last->name);
}

void lm_chunk_free(lm_chunk *chunk) {
    free(chunk->bytes.data);
    free(chunk->frames);
    *chunk = (lm_chunk){0};
}
