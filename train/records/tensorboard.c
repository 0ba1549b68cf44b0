#include "train/records/tensorboard.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/output.h"
#include "common/base/paths.h"
#include "kernels/counts.h"

/* An event file has two encodings: the fields of protocol buffers, inside TFRecord's frames. A zeroed buffer
 * is empty. */
typedef struct {
    uint8_t *data;
    int64_t bytes, capacity;
} wire_buffer;

/* A record is a length of 8 bytes, its checksum of 4, the message, and its checksum of 4. */
enum { RECORD_HEAD_BYTES = 12, RECORD_TAIL_BYTES = 4 };
enum { VARINT = 0, FIXED64 = 1, DELIMITED = 2, FIXED32 = 5 };

static void put(wire_buffer *wire, const void *data, int64_t bytes) {
    if (bytes == 0) return;
    wire->data = lm_grow(wire->data, &wire->capacity, wire->bytes + bytes, 1);
    memcpy(wire->data + wire->bytes, data, (size_t)bytes);
    wire->bytes += bytes;
}

static void put_varint(wire_buffer *wire, uint64_t value) {
    for (; value >= 0x80; value >>= 7)
        put(wire, &(uint8_t){(uint8_t)(value | 0x80)}, 1);
    put(wire, &(uint8_t){(uint8_t)value}, 1);
}

static uint64_t wire_read_varint(const uint8_t *data, int64_t bytes) {
    uint64_t value = 0;
    for (int i = 0; i < bytes && i < 10; i++) {
        value |= (uint64_t)(data[i] & 0x7f) << 7 * i;
        if (data[i] < 0x80) break;
    }
    return value;
}

static void put_field(wire_buffer *message, int field, int type, const void *data, int64_t bytes) {
    put_varint(message, (uint64_t)(field << 3 | type));
    if (type == DELIMITED) put_varint(message, (uint64_t)bytes);
    put(message, data, bytes);
}

static void wire_integer(wire_buffer *message, int field, uint64_t value) {
    put_field(message, field, VARINT, NULL, 0);
    put_varint(message, value);
}

static void wire_float(wire_buffer *message, int field, float value) {
    put_field(message, field, FIXED32, &value, sizeof value);
}

static void wire_double(wire_buffer *message, int field, double value) {
    put_field(message, field, FIXED64, &value, sizeof value);
}

static void wire_string(wire_buffer *message, int field, const char *text) {
    put_field(message, field, DELIMITED, text, (int64_t)strlen(text));
}

static void wire_free(wire_buffer *wire) {
    free(wire->data);
    *wire = (wire_buffer){0};
}

/* This leaves `inner` empty, as wire_frame does. */
static void wire_nest(wire_buffer *message, int field, wire_buffer *inner) {
    put_field(message, field, DELIMITED, inner->data, inner->bytes);
    wire_free(inner);
}

/* The checksum is CRC-32C, rotated and offset as TFRecord wants it. A step has some 200 bytes, so a bit at a time will
 * do. */
static uint32_t checksum(const void *data, int64_t bytes) {
    uint32_t crc = UINT32_MAX;
    for (int64_t i = 0; i < bytes; i++) {
        crc ^= ((const uint8_t *)data)[i];
        for (int bit = 0; bit < 8; bit++)
            crc = crc >> 1 ^ (crc & 1 ? 0x82f63b78u : 0);
    }
    crc = ~crc;
    return (crc >> 15 | crc << 17) + 0xa282ead8u;
}

static void put_checked(wire_buffer *records, const void *data, int64_t bytes) {
    put(records, data, bytes);
    put(records, &(uint32_t){checksum(data, bytes)}, sizeof(uint32_t));
}

static void wire_frame(wire_buffer *records, wire_buffer *inner) {
    put_checked(records, &inner->bytes, sizeof inner->bytes);
    put_checked(records, inner->data, inner->bytes);
    wire_free(inner);
}

static bool wire_is_sound(const uint8_t *message, int64_t bytes) {
    uint32_t stored;
    memcpy(&stored, message + bytes, sizeof stored);
    return stored == checksum(message, bytes);
}

static bool wire_read_head(uint64_t *length, const uint8_t head[RECORD_HEAD_BYTES]) {
    memcpy(length, head, sizeof *length);
    return *length <= UINT32_MAX && wire_is_sound(head, sizeof *length);
}

/* In our events the step comes after the time and the step's own key. */
enum { EVENT_STEP_OFFSET = 10 };

/* These are field numbers and constants of TensorBoard's event.proto, summary.proto, tensor.proto and
 * plugin_data.proto. */
enum { EVENT_TIME = 1, EVENT_STEP = 2, EVENT_FILE_VERSION = 3, EVENT_SUMMARY = 5, EVENT_SESSION = 7 };
enum { SESSION_STATUS = 1, STATUS_START = 1 };
enum { SUMMARY_VALUE = 1, VALUE_TAG = 1, VALUE_NUMBER = 2, VALUE_TENSOR = 8, VALUE_METADATA = 9 };
enum { METADATA_PLUGIN = 1, PLUGIN_NAME = 1, PLUGIN_CONTENT = 2 };
enum { TENSOR_TYPE = 1, TENSOR_STRING = 8, TYPE_STRING = 7 };
enum { HPARAMS_START = 3, START_ENTRY = 1, ENTRY_KEY = 1, ENTRY_VALUE = 2, AS_NUMBER = 2, AS_STRING = 3, AS_BOOL = 4 };

static wire_buffer start_event(int64_t step) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    wire_buffer event = {0};
    wire_double(&event, EVENT_TIME, (double)now.tv_sec + 1e-9 * (double)now.tv_nsec);
    wire_integer(&event, EVENT_STEP, (uint64_t)step);
    return event;
}

static void put_event(wire_buffer *records, int64_t step, int field, wire_buffer *content) {
    wire_buffer event = start_event(step);
    wire_nest(&event, field, content);
    wire_frame(records, &event);
}

static wire_buffer plugin_value(const char *tag, const char *plugin_name, wire_buffer *content) {
    wire_buffer plugin = {0}, metadata = {0}, value = {0};
    wire_string(&plugin, PLUGIN_NAME, plugin_name);
    wire_nest(&plugin, PLUGIN_CONTENT, content);
    wire_nest(&metadata, METADATA_PLUGIN, &plugin);
    wire_string(&value, VALUE_TAG, tag);
    wire_nest(&value, VALUE_METADATA, &metadata);
    return value;
}

/* TensorBoard renders Markdown, where indented lines are literal. */
static void put_text(wire_buffer *summary, const char *tag, const char *text) {
    char *block = lm_alloc(5 * (int64_t)strlen(text) + 5, 1), *end = stpcpy(block, "    ");
    for (const char *c = text; *c; c++) {
        *end++ = *c;
        if (*c == '\n' || (*c == '\r' && c[1] != '\n')) end = stpcpy(end, "    ");
    }
    wire_buffer tensor = {0}, value = plugin_value(tag, "text", &(wire_buffer){0});
    wire_integer(&tensor, TENSOR_TYPE, TYPE_STRING);
    wire_string(&tensor, TENSOR_STRING, block);
    wire_nest(&value, VALUE_TENSOR, &tensor);
    wire_nest(summary, SUMMARY_VALUE, &value);
    free(block);
}

static void put_hyperparameters(wire_buffer *summary, json_t *options) {
    wire_buffer start = {0}, content = {0};
    const char *name;
    json_t *option;
    json_object_foreach(options, name, option) {
        wire_buffer entry = {0}, typed = {0};
        if (json_is_number(option)) wire_double(&typed, AS_NUMBER, json_number_value(option));
        if (json_is_string(option)) wire_string(&typed, AS_STRING, json_string_value(option));
        if (json_is_boolean(option)) wire_integer(&typed, AS_BOOL, json_is_true(option));
        if (typed.bytes == 0) continue;
        wire_string(&entry, ENTRY_KEY, name);
        wire_nest(&entry, ENTRY_VALUE, &typed);
        wire_nest(&start, START_ENTRY, &entry);
    }
    wire_nest(&content, HPARAMS_START, &start);
    wire_buffer value = plugin_value("_hparams_/session_start_info", "hparams", &content);
    wire_nest(summary, SUMMARY_VALUE, &value);
}

static void put_opening(wire_buffer *records, int64_t step, const json_t *settings) {
    wire_buffer version = start_event(step), session = {0}, summary = {0};
    wire_string(&version, EVENT_FILE_VERSION, "brain.Event:2");
    wire_frame(records, &version);
    wire_integer(&session, SESSION_STATUS, STATUS_START);
    put_event(records, step, EVENT_SESSION, &session);
    char *text = lm_json_text(settings, JSON_INDENT(2));
    put_text(&summary, "settings", text);
    free(text);
    put_hyperparameters(&summary, json_object_get(settings, "options"));
    put_event(records, step, EVENT_SUMMARY, &summary);
}

static void put_scalars(wire_buffer *summary, json_t *line) {
    const char *key;
    json_t *number;
    json_object_foreach(line, key, number) {
        if (strcmp(key, "update_step") == 0) continue;
        wire_buffer value = {0};
        wire_string(&value, VALUE_TAG, key);
        wire_float(&value, VALUE_NUMBER, json_is_number(number) ? (float)json_number_value(number) : NAN);
        wire_nest(summary, SUMMARY_VALUE, &value);
    }
}

enum { WINDOW_BYTES = 4096 };

/* Readers take the files in the order of their names, which hold a time. */
#define EVENTS_FOLDER "tensorboard"
#define NAME_START "events.out.tfevents."
#define NAME_END ".lmsuite"

/* No reader gets past a torn record, so nothing more is added. A lost lease is reported by the other records. */
static void give_up(lm_tensorboard *events, const lm_error *cause) {
    if (!lm_lease_check(events->file.lease, LM_OK, &(lm_error){0}))
        lm_log("warning: the run goes on without TensorBoard's events: %s", cause->message);
    lm_tensorboard_close(events);
}

static void add_summary(lm_tensorboard *events, int64_t step, wire_buffer *summary) {
    wire_buffer records = {0};
    lm_error cause;
    lm_status status = LM_OK;
    if (events->settings) {
        lm_path folder = lm_path_folder(events->file.path.text);
        if (mkdir(folder.text, 0777) != 0 && errno != EEXIST) status = lm_write_failure(folder.text, &cause);
        put_opening(&records, events->first_step, events->settings);
        json_decref(events->settings);
        events->settings = NULL;
    }
    put_event(&records, step, EVENT_SUMMARY, summary);
    if (!status) status = lm_journal_append(&events->file, records.data, records.bytes, &cause);
    if (status) give_up(events, &cause);
    wire_free(&records);
}

void lm_tensorboard_add_scalars(lm_tensorboard *events, json_t *line) {
    if (!events->file.lease) return;
    wire_buffer summary = {0};
    put_scalars(&summary, line);
    add_summary(events, json_integer_value(json_object_get(line, "update_step")), &summary);
}

void lm_tensorboard_add_text(lm_tensorboard *events, int64_t step, const char *tag, const char *text) {
    if (!events->file.lease) return;
    wire_buffer summary = {0};
    put_text(&summary, tag, text);
    add_summary(events, step, &summary);
}

void lm_tensorboard_sync(lm_tensorboard *events) {
    lm_error cause;
    if (lm_journal_sync(&events->file, &cause)) give_up(events, &cause);
}

/* This sets *end to the end of the record with this head, at `start`, if that record is whole and not after `step`. */
static lm_status judge_record(int64_t *end, const lm_input *file, int64_t start, const uint8_t *head, int64_t step,
                              lm_error *err) {
    uint64_t length;
    if (!wire_read_head(&length, head) || length <= EVENT_STEP_OFFSET) return LM_OK;
    int64_t first = start + RECORD_HEAD_BYTES, bytes = (int64_t)length + RECORD_TAIL_BYTES;
    if (first + bytes > file->bytes) return LM_OK;
    uint8_t *event = lm_alloc(bytes, 1);
    lm_status status = lm_input_read(file, event, first, bytes, err);
    if (!status && wire_is_sound(event, (int64_t)length) &&
        wire_read_varint(event + EVENT_STEP_OFFSET, (int64_t)length - EVENT_STEP_OFFSET) <= (uint64_t)step)
        *end = first + bytes;
    free(event);
    return status;
}

/* This searches backwards for records' heads, so it reads little more than what goes. *end is 0 if all of it does. */
static lm_status find_end(int64_t *end, const lm_input *file, int64_t step, lm_error *err) {
    uint8_t window[WINDOW_BYTES + RECORD_HEAD_BYTES];
    *end = 0;
    for (int64_t beyond = file->bytes - RECORD_HEAD_BYTES; beyond > 0 && *end == 0; beyond -= WINDOW_BYTES) {
        int64_t first = lm_max(0, beyond - WINDOW_BYTES);
        LM_TRY(lm_input_read(file, window, first, beyond - first + RECORD_HEAD_BYTES, err));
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

/* A listing has our files in the folder, the oldest first. */
typedef struct {
    lm_path folder;
    lm_path_list names;
} listing;

static listing list_files(const lm_lease *lease) {
    listing files = {.folder = lm_path_join(lease->folder.text, EVENTS_FOLDER)};
    lm_list_folder(&files.names, files.folder.text, NAME_START "[0-9]*" NAME_END);
    return files;
}

static lm_path path_at(const listing *files, int64_t index) {
    return lm_path_join(files->folder.text, files->names.items[index]);
}

void lm_tensorboard_replace_by_copy(const lm_lease *lease) {
    listing files = list_files(lease);
    lm_error cause;
    if (files.names.count > 0 && lm_journal_replace_by_copy(path_at(&files, files.names.count - 1).text, &cause))
        lm_log("warning: the ousted job may still add to TensorBoard's events: %s", cause.message);
    lm_path_list_free(&files.names);
}

/* A file that loses all its records stays, so that its name is never used again. */
void lm_tensorboard_open(lm_tensorboard *events, const lm_lease *lease, int64_t resumed_step, json_t *settings) {
    lm_error cause;
    listing files = list_files(lease);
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
    *events = (lm_tensorboard){
        .file = {lease, lm_path_of("%s/" NAME_START "%010" PRId64 NAME_END, files.folder.text, stamp)},
        .first_step = resumed_step + 1,
        .settings = json_incref(settings),
    };
    if (status) give_up(events, &cause);
    lm_path_list_free(&files.names);
}

void lm_tensorboard_close(lm_tensorboard *events) {
    lm_journal_close(&events->file);
    json_decref(events->settings);
    *events = (lm_tensorboard){0};
}
