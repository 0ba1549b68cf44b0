#include "train/records/events.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/output.h"
#include "kernels/counts.h"
#include "train/records/event_messages.h"

enum { WINDOW_BYTES = 4096 };

/* Readers take the files in the order of their names, which hold a time. */
#define NAME_START "events.out.tfevents."
#define NAME_END ".lmsuite"

/* No reader gets past a torn record, so nothing more is added. A lost claim is reported by the other records. */
static void give_up(lm_events *events, const lm_error *cause) {
    if (!lm_claim_check(events->file.claim, LM_OK, &(lm_error){0}))
        lm_log("warning: the run goes on without TensorBoard's events: %s", cause->message);
    lm_events_close(events);
}

static void add_summary(lm_events *events, int64_t step, lm_wire *summary) {
    lm_wire records = {0};
    lm_error cause;
    lm_status status = LM_OK;
    if (events->settings) {
        lm_path folder = lm_path_folder(events->file.path.text);
        if (mkdir(folder.text, 0777) != 0 && errno != EEXIST) status = lm_write_failure(folder.text, &cause);
        lm_put_opening(&records, events->first_step, events->settings);
        json_decref(events->settings);
        events->settings = NULL;
    }
    lm_put_summary(&records, step, summary);
    if (!status) status = lm_journal_append(&events->file, records.data, records.bytes, &cause);
    if (status) give_up(events, &cause);
    lm_wire_free(&records);
}

void lm_events_add_scalars(lm_events *events, json_t *line) {
    if (!events->file.claim) return;
    lm_wire summary = {0};
    lm_put_scalars(&summary, line);
    add_summary(events, json_integer_value(json_object_get(line, "update_step")), &summary);
}

void lm_events_add_text(lm_events *events, int64_t step, const char *tag, const char *text) {
    if (!events->file.claim) return;
    lm_wire summary = {0};
    lm_put_text(&summary, tag, text);
    add_summary(events, step, &summary);
}

void lm_events_sync(lm_events *events) {
    lm_error cause;
    if (lm_journal_sync(&events->file, &cause)) give_up(events, &cause);
}

/* Whether the record with this head, at `start`, is whole and not after `step`. If so, *end is its end. */
static lm_status judge_record(int64_t *end, const lm_input *file, int64_t start, const uint8_t *head, int64_t step,
                              lm_error *err) {
    uint64_t length;
    if (!lm_wire_read_head(&length, head) || length <= LM_EVENT_STEP_OFFSET) return LM_OK;
    int64_t first = start + LM_RECORD_HEAD_BYTES, bytes = (int64_t)length + LM_RECORD_TAIL_BYTES;
    if (first + bytes > file->bytes) return LM_OK;
    uint8_t *event = lm_alloc(bytes, 1);
    lm_status status = lm_input_read(file, event, first, bytes, err);
    if (!status && lm_wire_is_sound(event, (int64_t)length) &&
        lm_wire_read_varint(event + LM_EVENT_STEP_OFFSET, (int64_t)length - LM_EVENT_STEP_OFFSET) <= (uint64_t)step)
        *end = first + bytes;
    free(event);
    return status;
}

/* Searches backwards for records' heads, so it reads little more than what goes. *end is 0 if all of it does. */
static lm_status find_end(int64_t *end, const lm_input *file, int64_t step, lm_error *err) {
    uint8_t window[WINDOW_BYTES + LM_RECORD_HEAD_BYTES];
    *end = 0;
    for (int64_t beyond = file->bytes - LM_RECORD_HEAD_BYTES; beyond > 0 && *end == 0; beyond -= WINDOW_BYTES) {
        int64_t first = lm_max(0, beyond - WINDOW_BYTES);
        LM_TRY(lm_input_read(file, window, first, beyond - first + LM_RECORD_HEAD_BYTES, err));
        for (int64_t at = beyond - 1; at >= first && *end == 0; at--)
            LM_TRY(judge_record(end, file, at, window + (at - first), step, err));
    }
    return LM_OK;
}

static lm_status drop_records_after(int64_t *end, const char *path, int64_t step, lm_error *err) {
    lm_input file;
    LM_TRY(lm_input_open(&file, path, err));
    lm_status status = find_end(end, &file, step, err);
    if (!status && *end < file.bytes && truncate(path, *end) != 0) status = lm_write_failure(path, err);
    lm_input_close(&file);
    return status;
}

/* Our files in the folder, the oldest first. */
typedef struct {
    lm_path folder;
    lm_path_list names;
} listing;

static listing list_files(const lm_claim *claim) {
    listing files = {.folder = lm_path_join(claim->folder.text, LM_EVENTS_FOLDER)};
    lm_list_folder(&files.names, files.folder.text, NAME_START "[0-9]*" NAME_END);
    return files;
}

static lm_path path_at(const listing *files, int64_t index) {
    return lm_path_join(files->folder.text, files->names.items[index]);
}

void lm_events_replace_by_copy(const lm_claim *claim) {
    listing files = list_files(claim);
    lm_error cause;
    if (files.names.count > 0 && lm_journal_replace_by_copy(path_at(&files, files.names.count - 1).text, &cause))
        lm_log("warning: the ousted job may still add to TensorBoard's events: %s", cause.message);
    lm_path_list_free(&files.names);
}

/* A file that loses all its records stays, so that its name is never used again. */
void lm_events_open(lm_events *events, const lm_claim *claim, int64_t resumed_step, json_t *settings) {
    lm_error cause;
    listing files = list_files(claim);
    int64_t stamp = time(NULL), kept = 0;
    lm_status status = LM_OK;
    if (files.names.count > 0) {
        int64_t newest = strtoll(files.names.items[files.names.count - 1] + strlen(NAME_START), NULL, 10);
        stamp = lm_max(stamp - 1, lm_min(newest, INT64_MAX - 1)) + 1;
        lm_remove_temporaries(path_at(&files, files.names.count - 1).text);
        if (resumed_step < 0) status = lm_move_aside(files.folder.text, &cause);
    }
    for (int64_t i = files.names.count - 1; i >= 0 && resumed_step >= 0 && kept == 0 && !status; i--)
        status = drop_records_after(&kept, path_at(&files, i).text, resumed_step, &cause);
    *events = (lm_events){
        .file = {claim, lm_path_of("%s/" NAME_START "%010" PRId64 NAME_END, files.folder.text, stamp)},
        .first_step = resumed_step + 1,
        .settings = json_incref(settings),
    };
    if (status) give_up(events, &cause);
    lm_path_list_free(&files.names);
}

void lm_events_close(lm_events *events) {
    lm_journal_close(&events->file);
    json_decref(events->settings);
    *events = (lm_events){0};
}
