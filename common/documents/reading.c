#include "common/documents/reading.h"

#include <stdlib.h>

#include "common/documents/inputs.h"
#include "common/documents/reader.h"

static const char *const FORMS[] = {"auto", "jsonl", "json", "text", NULL};
static const char *const SPLITS[] = {"line", "paragraph", "file", NULL};

const lm_option lm_reading_options[] = {
    {LM_OPTION(lm_reading, format, LM_OPT_CHOICE), "auto",
     "the input's format, if its content and suffix leave doubt. Parquet and Arrow are always detected",
     .choices = FORMS},
    {LM_OPTION(lm_reading, text_field, LM_OPT_TEXT), "text",
     "the JSON key, or the column of Parquet or Arrow, that holds the document", "KEY"},
    {LM_OPTION(lm_reading, split, LM_OPT_CHOICE), "line", "what counts as one document in plain text",
     .choices = SPLITS},
    {LM_OPTION(lm_reading, separator, LM_OPT_TEXT), NULL,
     "in plain text, end a document at each line that holds only this text. It overrides --split"},
    {LM_OPTION(lm_reading, skip_bad, LM_OPT_SWITCH), NULL,
     "skip and count broken records and unreadable files, and keep the whole records of a truncated file"},
    {LM_OPTION(lm_reading, strict, LM_OPT_SWITCH), NULL,
     "treat a record with invalid UTF-8 or a lone surrogate as broken. By default these become U+FFFD"},
    {0},
};

typedef struct {
    const lm_reading *reading;
    lm_document_use *use;
    void *context;
    lm_chunk chunk;
    lm_record record;
} visit;

/* This gives LM_STOPPED if `use` does. */
static lm_status read_chunks(lm_findings *found, visit *v, const char *path, lm_document_use *use, void *context,
                             lm_error *err) {
    lm_reader reader;
    lm_status status = lm_reader_open(&reader, path, v->reading, err);
    for (v->chunk.is_last = false; !status && !v->chunk.is_last;) {
        status = lm_reader_next(&v->chunk, &reader, err);
        if (!status) status = lm_chunk_visit(found, &v->chunk, &v->record, v->reading, use, context, err);
        if (status && status != LM_STOPPED) break;
        if (lm_chunk_check_encoding(&v->chunk, found, status == LM_STOPPED || v->chunk.is_last, err))
            status = LM_BAD_INPUT;
    }
    lm_reader_close(&reader);
    return status;
}

static lm_status stop_after_sample(void *context, lm_span text, lm_error *err) {
    (void)text, (void)err;
    const lm_findings *found = context;
    return found->encoding.text_bytes < LM_ENCODING_SAMPLE_BYTES ? LM_OK : LM_STOPPED;
}

/* Documents that were used cannot be taken back. So skip_bad tries a file's start before it uses any of it, and does
 * not excuse an encoding that shows only later, or in a pipe. */
static lm_status read_input(lm_findings *total, visit *v, const lm_listed_input *input, lm_error *err) {
    lm_findings tried = {0}, found = {0};
    lm_status status = LM_OK;
    if (v->reading->skip_bad && input->bytes >= 0)
        status = read_chunks(&tried, v, input->path, stop_after_sample, &tried, err);
    if (!status || status == LM_STOPPED) status = read_chunks(&found, v, input->path, v->use, v->context, err);
    if (!status) status = lm_chunk_conclude(&v->chunk, &found, false, err);
    lm_findings_add(total, &found);
    return lm_is_misencoded(&found.encoding) ? status : lm_drop_input(&total->flaws, status, v->reading, err);
}

lm_status lm_read_documents(const char *const *operands, int count, const lm_reading *reading, lm_document_use *use,
                            void *context, lm_error *err) {
    visit v = {reading, use, context};
    lm_findings total = {0};
    lm_inputs inputs;
    lm_status status = lm_inputs_list(&inputs, operands, count, err);
    for (int64_t i = 0; i < inputs.count && !status; i++)
        status = read_input(&total, &v, &inputs.items[i], err);
    if (!status && total.documents == 0) status = lm_refuse(err, "every input was skipped; see the lines above");
    if (status == LM_STOPPED) status = LM_OK;
    if (!status) {
        lm_inputs_log_strays(&inputs);
        lm_flaws_log(&total.flaws);
    }
    lm_inputs_free(&inputs);
    lm_chunk_free(&v.chunk);
    free(v.record.text.data);
    return status;
}
