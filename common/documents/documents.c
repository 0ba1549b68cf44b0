#include "common/documents/documents.h"

#include <stdlib.h>

#include "common/documents/inputs.h"
#include "common/documents/reader.h"

typedef struct {
    const lm_reading *reading;
    lm_document_use *use;
    void *context;
    lm_chunk chunk;
    lm_record record;
} visit;

static lm_status read_input(lm_findings *found, visit *v, const char *path, lm_error *err) {
    lm_reader reader;
    lm_status status = lm_reader_open(&reader, path, v->reading, err);
    for (v->chunk.is_last = false; !status && !v->chunk.is_last;) {
        status = lm_reader_next(&v->chunk, &reader, err);
        if (!status) status = lm_chunk_visit(found, &v->chunk, &v->record, v->reading, v->use, v->context, err);
    }
    lm_reader_close(&reader);
    return status ? status : lm_findings_conclude(found, v->chunk.name, v->chunk.is_cut ? &v->chunk.cut : NULL, err);
}

lm_status lm_read_documents(const char *const *operands, int count, const lm_reading *reading, lm_document_use *use,
                            void *context, lm_error *err) {
    visit v = {reading, use, context};
    lm_findings total = {0};
    lm_inputs inputs;
    lm_status status = lm_inputs_list(&inputs, operands, count, err);
    for (int64_t i = 0; i < inputs.count && !status; i++) {
        lm_findings found = {0};
        status = lm_drop_input(&total.flaws, read_input(&found, &v, inputs.items[i].path, err), reading, err);
        lm_findings_add(&total, &found);
    }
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
