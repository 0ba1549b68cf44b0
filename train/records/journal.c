#include "train/records/journal.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/memory.h"
#include "common/base/output.h"
#include "kernels/counts.h"

enum { WINDOW_BYTES = 4096, COPIED_BYTES = 1 << 20 };

static lm_status copy(lm_output *out, const lm_input *in, lm_error *err) {
    char *piece = lm_alloc(COPIED_BYTES, 1);
    lm_status status = LM_OK;
    while (!status && out->bytes < in->bytes) {
        int64_t bytes = lm_min(COPIED_BYTES, in->bytes - out->bytes);
        status = lm_input_read(in, piece, out->bytes, bytes, err);
        if (!status) status = lm_output_append(out, piece, bytes, err);
    }
    free(piece);
    return status;
}

lm_status lm_journal_replace_by_copy(const char *path, lm_error *err) {
    if (!lm_input_may_exist(path)) return LM_OK;
    lm_input in;
    lm_output out = {0};
    LM_TRY(lm_input_open(&in, path, err));
    lm_status status = lm_output_open(&out, path, err);
    if (!status) status = copy(&out, &in, err);
    if (!status) status = lm_output_publish(&out, err);
    lm_output_close(&out);
    lm_input_close(&in);
    return status;
}

/* This finds the start of the line whose last byte is before `end`. */
static lm_status find_line_start(int64_t *start, const lm_input *file, int64_t end, lm_error *err) {
    char window[WINDOW_BYTES];
    for (*start = end - 1; *start > 0;) {
        int64_t bytes = lm_min(*start, WINDOW_BYTES);
        *start -= bytes;
        LM_TRY(lm_input_read(file, window, *start, bytes, err));
        const char *newline = memrchr(window, '\n', (size_t)bytes);
        if (!newline) continue;
        *start += newline + 1 - window;
        break;
    }
    return LM_OK;
}

/* Either sets *kept to the line before *end, or moves *end to its start. */
static lm_status judge_last_line(json_t **kept, int64_t *end, const lm_input *file, int64_t step, lm_error *err) {
    int64_t start;
    LM_TRY(find_line_start(&start, file, *end, err));
    int64_t length = lm_min(*end - start, LM_SMALL_JSON_BYTES);
    char *line = lm_alloc(length, 1);
    lm_status status = lm_input_read(file, line, start, length, err);
    json_t *object = !status && line[length - 1] == '\n' ? json_loadb(line, (size_t)length, 0, NULL) : NULL;
    json_t *found = json_object_get(object, "update_step");
    if (json_is_integer(found) && json_integer_value(found) <= step)
        *kept = json_incref(object);
    else
        *end = start;
    json_decref(object);
    free(line);
    return status;
}

lm_status lm_journal_drop_lines_after(json_t **last, const char *path, int64_t step, lm_error *err) {
    lm_input file;
    *last = NULL;
    if (lm_file_bytes(path) <= 0) return LM_OK;
    LM_TRY(lm_input_open(&file, path, err));
    lm_status status = LM_OK;
    int64_t end = file.bytes;
    while (!status && end > 0 && !*last)
        status = judge_last_line(last, &end, &file, step, err);
    if (!status && end < file.bytes && truncate(path, end) != 0) status = lm_write_failure(path, err);
    lm_input_close(&file);
    return status;
}

static lm_status append(lm_journal *journal, const char *data, int64_t bytes, lm_error *err) {
    if (!journal->is_open) {
        journal->descriptor = open(journal->path.text, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
        if (journal->descriptor < 0) return lm_write_failure(journal->path.text, err);
        journal->is_open = true;
    }
    for (ssize_t written; bytes > 0; data += written, bytes -= written)
        if ((written = write(journal->descriptor, data, (size_t)bytes)) < 0)
            return lm_write_failure(journal->path.text, err);
    return LM_OK;
}

lm_status lm_journal_append(lm_journal *journal, const void *data, int64_t bytes, lm_error *err) {
    LM_TRY(lm_lease_check(journal->lease, LM_OK, err));
    lm_status status = append(journal, data, bytes, err);
    return status ? lm_lease_check(journal->lease, status, err) : LM_OK;
}

lm_status lm_journal_append_line(lm_journal *journal, const json_t *object, lm_error *err) {
    char *text = lm_json_text(object, 0), *line = lm_format("%s\n", text);
    lm_status status = lm_journal_append(journal, line, (int64_t)strlen(line), err);
    free(line);
    free(text);
    return status;
}

lm_status lm_journal_sync(lm_journal *journal, lm_error *err) {
    if (!journal->is_open) return LM_OK;
    if (fsync(journal->descriptor) != 0) return lm_write_failure(journal->path.text, err);
    journal->is_open = false;
    return close(journal->descriptor) == 0 ? LM_OK : lm_write_failure(journal->path.text, err);
}

void lm_journal_close(lm_journal *journal) {
    if (journal->is_open) close(journal->descriptor);
    journal->is_open = false;
}
