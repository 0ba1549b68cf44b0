#include "common/model/config/config_keys.h"

#include <stdlib.h>

#include "common/base/memory.h"

bool lm_config_is_fixed(const char *key, const lm_fixed_key *fixed, int count) {
    for (int i = 0; i < count; i++)
        if (strcmp(key, fixed[i].key) == 0) return true;
    return false;
}

lm_status lm_config_check_fixed(const json_t *file, const lm_fixed_key *fixed, int count, lm_error *err) {
    lm_status status = LM_OK;
    for (int i = 0; i < count && !status; i++) {
        json_t *found = lm_config_member(file, fixed[i].key),
               *wanted = json_loads(fixed[i].value, JSON_DECODE_ANY, NULL);
        if (found && !lm_json_same_value(found, wanted)) {
            char *text = lm_json_text(found, 0);
            status = lm_refuse(err, "%s: %.60s is not supported; it must be %s", fixed[i].key, text, fixed[i].value);
            free(text);
        }
        json_decref(wanted);
    }
    return status;
}

lm_status lm_config_read_key(void *values, const lm_option *key, const json_t *object, lm_error *err) {
    const json_t *value = lm_config_member(object, key->name);
    lm_option_clear(key, values);
    if (!value && key->required) return lm_refuse(err, "%s: missing; add it", key->name);
    if (!value) return key->fallback ? lm_option_set(key, values, key->fallback, err) : LM_OK;
    char *text = json_is_string(value) ? lm_format("%s", json_string_value(value)) : lm_json_text(value, 0);
    lm_status status = lm_option_set(key, values, text, err);
    free(text);
    return status ? lm_refuse(err, "%s: %s", key->name, err->message) : LM_OK;
}
