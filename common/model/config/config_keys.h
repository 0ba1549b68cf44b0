/* What the readers and writers of config.json's keys share. */
#pragma once

#include "common/base/option.h"
#include "common/model/config/config.h"

/* A checkpoint records has_unchecked_keys under this key. */
#define LM_UNCHECKED_KEY "lmsuite_unchecked_keys"

/* The key must be absent, null or this JSON value. */
typedef struct {
    const char *key, *value;
} lm_fixed_key;

bool lm_config_is_fixed(const char *key, const lm_fixed_key *fixed, int count);
LM_CHECKED lm_status lm_config_check_fixed(const json_t *file, const lm_fixed_key *fixed, int count, lm_error *err);

/* Whether config.c's own tables have the key. */
bool lm_config_has_key(const char *key);

/* Both take the file as it was written, and the config that was read from it. The first refuses what transformers
 * would read differently, and the second what nobody would read. */
LM_CHECKED lm_status lm_config_check_published(const lm_model_config *config, const json_t *file, lm_error *err);
LM_CHECKED lm_status lm_config_check_unread(const lm_model_config *config, const json_t *file, lm_error *err);

/* A null counts as absent. */
static inline json_t *lm_config_member(const json_t *object, const char *key) {
    json_t *value = json_object_get(object, key);
    return json_is_null(value) ? NULL : value;
}

/* Sets the key's field in `values` from the object's member of its name. */
LM_CHECKED lm_status lm_config_read_key(void *values, const lm_option *key, const json_t *object, lm_error *err);

/* What sets the families and their members apart. model_type, with the tied head whose default it decides, is read
 * before the sizes; biases, the window and RoPE's scaling after them. `file` has RoPE's keys at its top level. */
LM_CHECKED lm_status lm_config_read_model_type(lm_model_config *config, const json_t *file, lm_error *err);
LM_CHECKED lm_status lm_config_read_family(lm_model_config *config, const json_t *file, lm_error *err);
json_t *lm_config_family_json(const lm_model_config *config);
const char *lm_config_family_difference(const lm_model_config *a, const lm_model_config *b);
