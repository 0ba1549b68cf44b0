/* This reads single keys of config.json, and lists the keys that every family has. */
#pragma once

#include "common/base/option.h"
#include "common/model/config/config.h"

/* A checkpoint records has_unchecked_keys under this key. */
#define LM_UNCHECKED_KEY "lmsuite_unchecked_keys"

/* These keys are read like options into an lm_model_config, and shapes_result marks those that define the model's
 * function. The table ends with a NULL name. */
extern const lm_option lm_config_common_keys[];
/* This says whether a config.json that we write has this one of them. */
bool lm_config_states_key(const lm_model_config *config, const lm_option *key);

/* The value is JSON text. */
typedef struct {
    const char *key, *value;
} lm_key_value;

/* A null counts as absent. */
static inline json_t *lm_config_member(const json_t *object, const char *key) {
    json_t *value = json_object_get(object, key);
    return json_is_null(value) ? NULL : value;
}

/* This sets the key's field in `values` from the object's member of the same name. */
LM_CHECKED lm_status lm_config_read_key(void *values, const lm_option *key, const json_t *object, lm_error *err);

/* This finds the member's value among `names`, which end with NULL. An absent member means the first name. */
LM_CHECKED lm_status lm_config_read_name(int *index, const json_t *object, const char *key, const char *const *names,
                                         lm_error *err);

/* A list of keys and values ends with a NULL key. The result is NULL if the list lacks the key. */
const lm_key_value *lm_config_find_key(const lm_key_value *list, const char *key);

/* Each listed key must be absent from the file, be null, or have the listed value. */
LM_CHECKED lm_status lm_config_check_fixed(const json_t *file, const lm_key_value *fixed, lm_error *err);
