#include "common/model/config/config_keys.h"

#include <stdlib.h>

#include "common/base/memory.h"
#include "kernels/device.h"

#define KEY(field, type) LM_OPTION(lm_model_config, field, type)

const lm_option lm_config_common_keys[] = {
    {KEY(vocab_size, LM_OPT_COUNT), .min = 2, .max = LM_MAX_VOCABULARY, .required = true, .shapes_result = true},
    {KEY(hidden_size, LM_OPT_COUNT), .min = 1, .max = LM_MAX_WIDTH, .required = true, .shapes_result = true},
    {KEY(intermediate_size, LM_OPT_COUNT), .min = 1, .max = LM_MAX_WIDTH, .required = true, .shapes_result = true},
    {KEY(num_hidden_layers, LM_OPT_COUNT), .min = 1, .max = LM_MAX_LAYERS, .required = true, .shapes_result = true},
    {KEY(num_attention_heads, LM_OPT_COUNT), .min = 1, .max = LM_MAX_HEADS, .required = true, .shapes_result = true},
    {KEY(num_key_value_heads, LM_OPT_COUNT), .min = 1, .max = LM_MAX_HEADS, .shapes_result = true},
    {KEY(head_dim, LM_OPT_COUNT), .min = 2, .max = LM_WIDEST_HEAD, .shapes_result = true},
    {KEY(rms_norm_eps, LM_OPT_REAL), "1e-6", .min = 1e-30, .max = 1, .shapes_result = true},
    {KEY(rope_theta, LM_OPT_REAL), "10000", .min = 1, .max = 1e30, .shapes_result = true},
    {KEY(max_position_embeddings, LM_OPT_COUNT), "2048", .min = 1},
    {KEY(initializer_range, LM_OPT_REAL), "0.02", .max = 100},
    {KEY(residual_initializer_range, LM_OPT_REAL), .max = 100},
    {KEY(attention_dropout, LM_OPT_REAL), "0", .max = 0.999},
    /* A key with a help text is one that transformers does not have, so files state it only if it is set. A change to
     * the model goes here, with shapes_result, and lm-convert then refuses to export it as a stock model. */
    {KEY(dropout, LM_OPT_REAL), "0", "dropout of the embedding and the branches", .max = 0.999},
    {NULL},
};

bool lm_config_states_key(const lm_model_config *config, const lm_option *key) {
    return !key->help || !lm_option_is_default(key, config);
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

lm_status lm_config_read_name(int *index, const json_t *object, const char *key, const char *const *names,
                              lm_error *err) {
    const json_t *value = lm_config_member(object, key);
    for (*index = 0; names[*index]; ++*index)
        if (!value || (json_is_string(value) && strcmp(json_string_value(value), names[*index]) == 0)) return LM_OK;
    char *found = lm_json_text(value, 0), *known = lm_option_choices_text(&(lm_option){.choices = names});
    lm_error_set(err, "%s: %.60s is not supported; it must be one of %s", key, found, known);
    free(known);
    free(found);
    return LM_BAD_INPUT;
}

const lm_key_value *lm_config_find_key(const lm_key_value *list, const char *key) {
    for (; list->key; list++)
        if (strcmp(key, list->key) == 0) return list;
    return NULL;
}

lm_status lm_config_check_fixed(const json_t *file, const lm_key_value *fixed, lm_error *err) {
    lm_status status = LM_OK;
    for (; fixed->key && !status; fixed++) {
        json_t *found = lm_config_member(file, fixed->key), *wanted = json_loads(fixed->value, JSON_DECODE_ANY, NULL);
        if (found && !lm_json_same_value(found, wanted)) {
            char *text = lm_json_text(found, 0);
            status = lm_refuse(err, "%s: %.60s is not supported; it must be %s", fixed->key, text, fixed->value);
            free(text);
        }
        json_decref(wanted);
    }
    return status;
}
