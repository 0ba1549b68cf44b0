/* This module reads the settings of a component in tokenizer.json. Messages name neither the file nor the section. */
#pragma once

#include "common/formats/tokenizer_json.h"
#include "common/text/patterns/pattern.h"

#define LM_UNSUPPORTED "is not supported; use a Unigram or BPE tokenizer that 'lm-tokenize --help' lists"
#define LM_DAMAGED "is damaged; copy the file again"

/* The span is empty unless the value is a string. */
static inline lm_span lm_json_span(const json_t *value) {
    const char *text = json_string_value(value);
    return (lm_span){(const uint8_t *)(text ? text : ""), (int64_t)json_string_length(value)};
}

/* This also knows the models that early versions of the library saved without a type. */
const char *lm_component_type(const json_t *json);

static inline bool lm_component_is(const json_t *json, const char *type) {
    return strcmp(lm_component_type(json), type) == 0;
}

enum { LM_MAX_STEPS = 64, LM_MAX_SETTING_BYTES = 64 };

/* Successive replacements could make a text grow without end. NFKC alone can make it 11 times as long. */
static inline bool lm_is_overgrown(int64_t bytes, int64_t bytes_at_first) {
    return bytes > 16 * bytes_at_first + 4096;
}

#define LM_OVERGROWN "the tokenizer makes this text more than 16 times as long"
#define LM_MATCHER_GAVE_UP "a pattern of the tokenizer backtracks beyond the matcher's limits on this text"

/* These are a section's components in order, with its Sequences opened. */
typedef struct {
    json_t *items[LM_MAX_STEPS];
    int count;
} lm_component_list;

/* `member` holds a Sequence's steps. A null section has none. */
LM_CHECKED lm_status lm_list_components(lm_component_list *steps, json_t *section, const char *member, lm_error *err);

/* A setting is a short string. */
typedef struct {
    uint8_t data[LM_MAX_SETTING_BYTES];
    int bytes;
} lm_setting;

static inline lm_span lm_setting_span(const lm_setting *setting) {
    return (lm_span){setting->data, setting->bytes};
}

LM_CHECKED lm_status lm_read_text_setting(lm_setting *out, const json_t *json, const char *name, lm_error *err);
LM_CHECKED lm_status lm_read_character_setting(lm_setting *out, const json_t *json, const char *name, lm_error *err);

/* This finds the position of the setting among `choices`, which end in NULL. An absent one is the first. */
LM_CHECKED lm_status lm_read_choice_setting(int *out, const json_t *json, const char *name, const char *const *choices,
                                            lm_error *err);

/* The setting is "pattern": {"String": ...} or {"Regex": ...}. */
LM_CHECKED lm_status lm_read_pattern_setting(lm_pattern **out, const json_t *json, lm_error *err);

/* Metaspace's pre-tokenizer and its decoder share these settings. */
typedef struct {
    lm_setting mark; /* This character stands for a space. */
    enum { LM_PREPEND_ALWAYS, LM_PREPEND_FIRST, LM_PREPEND_NEVER } scheme;
    bool splits;
} lm_metaspace_settings;

LM_CHECKED lm_status lm_read_metaspace(lm_metaspace_settings *out, const json_t *json, lm_error *err);
