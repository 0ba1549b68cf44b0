#include "train/records/event_messages.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "common/base/memory.h"

/* Field numbers and constants of TensorBoard's event.proto, summary.proto, tensor.proto and plugin_data.proto. */
enum { EVENT_TIME = 1, EVENT_STEP = 2, EVENT_FILE_VERSION = 3, EVENT_SUMMARY = 5, EVENT_SESSION = 7 };
enum { SESSION_STATUS = 1, STATUS_START = 1 };
enum { SUMMARY_VALUE = 1, VALUE_TAG = 1, VALUE_NUMBER = 2, VALUE_TENSOR = 8, VALUE_METADATA = 9 };
enum { METADATA_PLUGIN = 1, PLUGIN_NAME = 1, PLUGIN_CONTENT = 2 };
enum { TENSOR_TYPE = 1, TENSOR_STRING = 8, TYPE_STRING = 7 };
enum { HPARAMS_START = 3, START_ENTRY = 1, ENTRY_KEY = 1, ENTRY_VALUE = 2, AS_NUMBER = 2, AS_STRING = 3, AS_BOOL = 4 };

static lm_wire start_event(int64_t step) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    lm_wire event = {0};
    lm_wire_double(&event, EVENT_TIME, (double)now.tv_sec + 1e-9 * (double)now.tv_nsec);
    lm_wire_integer(&event, EVENT_STEP, (uint64_t)step);
    return event;
}

static void put_event(lm_wire *records, int64_t step, int field, lm_wire *content) {
    lm_wire event = start_event(step);
    lm_wire_nest(&event, field, content);
    lm_wire_frame(records, &event);
}

static lm_wire plugin_value(const char *tag, const char *plugin_name, lm_wire *content) {
    lm_wire plugin = {0}, metadata = {0}, value = {0};
    lm_wire_string(&plugin, PLUGIN_NAME, plugin_name);
    lm_wire_nest(&plugin, PLUGIN_CONTENT, content);
    lm_wire_nest(&metadata, METADATA_PLUGIN, &plugin);
    lm_wire_string(&value, VALUE_TAG, tag);
    lm_wire_nest(&value, VALUE_METADATA, &metadata);
    return value;
}

/* TensorBoard renders Markdown, where indented lines are literal. */
void lm_put_text(lm_wire *summary, const char *tag, const char *text) {
    char *block = lm_alloc(5 * (int64_t)strlen(text) + 5, 1), *end = stpcpy(block, "    ");
    for (const char *c = text; *c; c++) {
        *end++ = *c;
        if (*c == '\n' || (*c == '\r' && c[1] != '\n')) end = stpcpy(end, "    ");
    }
    lm_wire tensor = {0}, value = plugin_value(tag, "text", &(lm_wire){0});
    lm_wire_integer(&tensor, TENSOR_TYPE, TYPE_STRING);
    lm_wire_string(&tensor, TENSOR_STRING, block);
    lm_wire_nest(&value, VALUE_TENSOR, &tensor);
    lm_wire_nest(summary, SUMMARY_VALUE, &value);
    free(block);
}

static void put_hyperparameters(lm_wire *summary, json_t *options) {
    lm_wire start = {0}, content = {0};
    const char *name;
    json_t *option;
    json_object_foreach(options, name, option) {
        lm_wire entry = {0}, typed = {0};
        if (json_is_number(option)) lm_wire_double(&typed, AS_NUMBER, json_number_value(option));
        if (json_is_string(option)) lm_wire_string(&typed, AS_STRING, json_string_value(option));
        if (json_is_boolean(option)) lm_wire_integer(&typed, AS_BOOL, json_is_true(option));
        if (typed.bytes == 0) continue;
        lm_wire_string(&entry, ENTRY_KEY, name);
        lm_wire_nest(&entry, ENTRY_VALUE, &typed);
        lm_wire_nest(&start, START_ENTRY, &entry);
    }
    lm_wire_nest(&content, HPARAMS_START, &start);
    lm_wire value = plugin_value("_hparams_/session_start_info", "hparams", &content);
    lm_wire_nest(summary, SUMMARY_VALUE, &value);
}

void lm_put_opening(lm_wire *records, int64_t step, const json_t *settings) {
    lm_wire version = start_event(step), session = {0}, summary = {0};
    lm_wire_string(&version, EVENT_FILE_VERSION, "brain.Event:2");
    lm_wire_frame(records, &version);
    lm_wire_integer(&session, SESSION_STATUS, STATUS_START);
    put_event(records, step, EVENT_SESSION, &session);
    char *text = lm_json_text(settings, JSON_INDENT(2));
    lm_put_text(&summary, "settings", text);
    free(text);
    put_hyperparameters(&summary, json_object_get(settings, "options"));
    put_event(records, step, EVENT_SUMMARY, &summary);
}

void lm_put_scalars(lm_wire *summary, json_t *line) {
    const char *key;
    json_t *number;
    json_object_foreach(line, key, number) {
        if (strcmp(key, "update_step") == 0) continue;
        lm_wire value = {0};
        lm_wire_string(&value, VALUE_TAG, key);
        lm_wire_float(&value, VALUE_NUMBER, json_is_number(number) ? (float)json_number_value(number) : NAN);
        lm_wire_nest(summary, SUMMARY_VALUE, &value);
    }
}

void lm_put_summary(lm_wire *records, int64_t step, lm_wire *summary) {
    put_event(records, step, EVENT_SUMMARY, summary);
}
