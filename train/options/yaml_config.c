#include "train/options/yaml_config.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <yaml.h>

#include "common/base/files.h"
#include "common/base/memory.h"

typedef struct {
    const char *path;
    yaml_parser_t parser;
    yaml_event_t event;
} reader;

static lm_status refuse_here(const reader *in, const char *problem, lm_error *err) {
    return lm_refuse(err, "%s: line %zu: %s", in->path, in->event.start_mark.line + 1, problem);
}

static lm_status next_event(reader *in, lm_error *err) {
    yaml_event_delete(&in->event);
    if (!yaml_parser_parse(&in->parser, &in->event))
        return lm_refuse(err, "%s: line %zu, column %zu: not valid YAML (%s); mend the file there", in->path,
                         in->parser.problem_mark.line + 1, in->parser.problem_mark.column + 1,
                         in->parser.problem ? in->parser.problem : "out of memory");
    bool has_nul = in->event.type == YAML_SCALAR_EVENT &&
                   strlen((const char *)in->event.data.scalar.value) != in->event.data.scalar.length;
    return has_nul ? refuse_here(in, "the text holds a NUL character; take it out", err) : LM_OK;
}

static const char *scalar_text(const reader *in) {
    return (const char *)in->event.data.scalar.value;
}

/* The trainers read YAML 1.1, in which these words are null, true and false unless they are quoted. */
static json_t *scalar_value(const reader *in) {
    static const char *const words[][2] = {{"", NULL},     {"~", NULL},     {"null", NULL},  {"yes", "true"},
                                           {"on", "true"}, {"no", "false"}, {"off", "false"}};
    for (int i = 0; i < LM_COUNT_OF(words) && in->event.data.scalar.style == YAML_PLAIN_SCALAR_STYLE; i++)
        if (strcasecmp(scalar_text(in), words[i][0]) == 0) return words[i][1] ? json_string(words[i][1]) : json_null();
    return lm_json_string(scalar_text(in));
}

static const char NOT_A_VALUE[] = "an option takes one value or a plain list, with no nesting or *alias; write it out";

/* An empty list or set, as the trainers save for an option that was not given, is null. */
static lm_status read_collection(json_t **value, reader *in, lm_error *err) {
    bool is_list = in->event.type == YAML_SEQUENCE_START_EVENT;
    char *joined = NULL;
    int64_t length = 0, capacity = 0;
    lm_status status;
    while (!(status = next_event(in, err)) && is_list && in->event.type == YAML_SCALAR_EVENT) {
        joined = lm_grow(joined, &capacity, length + (int64_t)in->event.data.scalar.length + 2, 1);
        length = stpcpy(stpcpy(joined + length, length > 0 ? "," : ""), scalar_text(in)) - joined;
    }
    if (!status && in->event.type != (is_list ? YAML_SEQUENCE_END_EVENT : YAML_MAPPING_END_EVENT))
        status = refuse_here(in, NOT_A_VALUE, err);
    if (!status) *value = joined ? lm_json_string(joined) : json_null();
    free(joined);
    return status;
}

static lm_status read_value(json_t **value, reader *in, lm_error *err) {
    LM_TRY(next_event(in, err));
    if (in->event.type == YAML_ALIAS_EVENT) return refuse_here(in, NOT_A_VALUE, err);
    if (in->event.type != YAML_SCALAR_EVENT) return read_collection(value, in, err);
    *value = scalar_value(in);
    return LM_OK;
}

static lm_status read_option(json_t *options, reader *in, lm_error *err) {
    if (json_object_get(options, scalar_text(in)))
        return lm_refuse(err, "%s: line %zu: %s is set twice; keep one", in->path, in->event.start_mark.line + 1,
                         scalar_text(in));
    json_t *name = lm_json_string(scalar_text(in)), *value = NULL;
    lm_status status = read_value(&value, in, err);
    if (!status) json_object_set_new(options, json_string_value(name), value);
    json_decref(name);
    return status;
}

static lm_status read_file(json_t *options, reader *in, lm_error *err) {
    static const char NO_MAPPING[] = "the file must be one YAML document, of lines such as \"lr: 4e-4\"";
    static const yaml_event_type_t opening[] = {YAML_STREAM_START_EVENT, YAML_DOCUMENT_START_EVENT,
                                                YAML_MAPPING_START_EVENT};
    static const yaml_event_type_t closing[] = {YAML_MAPPING_END_EVENT, YAML_DOCUMENT_END_EVENT, YAML_STREAM_END_EVENT};
    for (int i = 0; i < LM_COUNT_OF(opening); i++) {
        LM_TRY(next_event(in, err));
        if (in->event.type != opening[i]) return refuse_here(in, NO_MAPPING, err);
    }
    LM_TRY(next_event(in, err));
    while (in->event.type == YAML_SCALAR_EVENT) {
        LM_TRY(read_option(options, in, err));
        LM_TRY(next_event(in, err));
    }
    for (int i = 0; i < LM_COUNT_OF(closing); i++) {
        if (i > 0) LM_TRY(next_event(in, err));
        if (in->event.type != closing[i]) return refuse_here(in, NO_MAPPING, err);
    }
    return LM_OK;
}

lm_status lm_yaml_config_load(json_t **options, const char *path, lm_error *err) {
    char *text;
    int64_t bytes;
    LM_TRY(lm_read_text(&text, &bytes, path, LM_SMALL_JSON_BYTES, err));
    *options = json_object();
    reader in = {.path = path};
    lm_status status = yaml_parser_initialize(&in.parser) ? LM_OK : lm_fail(err, "%s: no memory to read it", path);
    if (!status) {
        yaml_parser_set_input_string(&in.parser, (const unsigned char *)text, (size_t)bytes);
        status = read_file(*options, &in, err);
    }
    if (status) json_decref(*options);
    yaml_event_delete(&in.event);
    yaml_parser_delete(&in.parser);
    free(text);
    return status;
}
