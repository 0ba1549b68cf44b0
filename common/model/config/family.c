/* The keys of config.json that differ between LLaMA, Mistral, Qwen2 and Argonne. */
#include <stdlib.h>

#include "common/base/memory.h"
#include "common/model/config/config_keys.h"
#include "kernels/tensor.h"

enum { ARGONNE = LM_FAMILY_QWEN2 + 1 }; /* a LLaMA under other names */

static const char *const model_types[] = {"llama", "mistral", "qwen2", [ARGONNE] = "argonne2", NULL};
static const char *const class_names[] = {"LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM"};
static const char *const rope_types[] = {"default", "linear", "llama3", NULL};

#define SCALING_KEY(field, type) LM_OPTION(lm_rope_scaling, field, type), .required = true

static const lm_option scaling_keys[] = {
    {SCALING_KEY(factor, LM_OPT_REAL), .min = 1, .max = 1e9},
    {SCALING_KEY(low_freq_factor, LM_OPT_REAL), .min = 1e-9, .max = 1e9},
    {SCALING_KEY(high_freq_factor, LM_OPT_REAL), .min = 1e-9, .max = 1e9},
    {SCALING_KEY(original_max_position_embeddings, LM_OPT_COUNT), .min = 1},
};
/* How many of those each type has. */
static const int scaling_key_counts[] = {[LM_ROPE_LINEAR] = 1, [LM_ROPE_LLAMA3] = LM_COUNT_OF(scaling_keys)};

/* The first name is the default. */
static lm_status read_name(int *index, const json_t *file, const char *key, const char *const *names, lm_error *err) {
    const json_t *value = lm_config_member(file, key);
    for (*index = 0; names[*index]; ++*index)
        if (!value || (json_is_string(value) && strcmp(json_string_value(value), names[*index]) == 0)) return LM_OK;
    char *found = lm_json_text(value, 0), *known = lm_option_choices_text(&(lm_option){.choices = names});
    lm_error_set(err, "%s: %.60s is not supported; it must be one of %s", key, found, known);
    free(known);
    free(found);
    return LM_BAD_INPUT;
}

static lm_status read_switch(bool *value, const json_t *file, const char *name, const char *fallback, lm_error *err) {
    return lm_config_read_key(value, &(lm_option){.name = name, .type = LM_OPT_SWITCH, .fallback = fallback}, file,
                              err);
}

static lm_status read_count(int64_t *value, const json_t *file, const char *name, const char *fallback, lm_error *err) {
    return lm_config_read_key(value, &(lm_option){.name = name, .type = LM_OPT_COUNT, .fallback = fallback}, file, err);
}

static lm_status read_scaling(lm_rope_scaling *scaling, const json_t *file, lm_error *err) {
    int type;
    LM_TRY(read_name(&type, file, "rope_type", rope_types, err));
    scaling->rope_type = (lm_rope_type)type;
    for (int i = 0; i < LM_COUNT_OF(scaling_keys) && i < scaling_key_counts[type]; i++)
        LM_TRY(lm_config_read_key(scaling, &scaling_keys[i], file, err));
    const json_t *factor = lm_config_member(file, "factor");
    if (type == LM_ROPE_DEFAULT && factor && json_number_value(factor) != 1)
        return lm_refuse(err, "factor: %g scales nothing without a rope_type; add one, or remove it",
                         json_number_value(factor));
    if (type == LM_ROPE_LLAMA3 && scaling->high_freq_factor <= scaling->low_freq_factor)
        return lm_refuse(err, "high_freq_factor: is not above low_freq_factor; use the model's own values");
    return LM_OK;
}

/* transformers 5 also lists each layer's kind of attention. */
static lm_status check_layer_types(const lm_model_config *c, const json_t *file, lm_error *err) {
    size_t layer;
    json_t *type;
    json_array_foreach(lm_config_member(file, "layer_types"), layer, type) {
        bool slides = c->sliding_window > 0 && (int64_t)layer >= c->max_window_layers;
        const char *implied = slides ? "sliding_attention" : "full_attention";
        if (!json_is_string(type) || strcmp(json_string_value(type), implied) != 0)
            return lm_refuse(err,
                             "layer_types: entry %zu is not \"%s\", as the other keys imply; other patterns of layers "
                             "are not supported",
                             layer, implied);
    }
    return LM_OK;
}

/* Here null means no window, and an absent key transformers' default. */
static lm_status read_window(lm_model_config *c, const json_t *file, lm_error *err) {
    bool slides = c->family == LM_FAMILY_MISTRAL;
    if (c->family == LM_FAMILY_LLAMA && lm_config_member(file, "sliding_window"))
        return lm_refuse(err, "sliding_window: is supported only in model_type mistral and qwen2; it must be null");
    if (c->family == LM_FAMILY_QWEN2) LM_TRY(read_switch(&slides, file, "use_sliding_window", "false", err));
    if (!slides || json_is_null(json_object_get(file, "sliding_window"))) return LM_OK;
    int64_t full_layers = 0;
    if (c->family == LM_FAMILY_QWEN2) LM_TRY(read_count(&full_layers, file, "max_window_layers", "28", err));
    if (full_layers >= c->num_hidden_layers) return LM_OK;
    c->max_window_layers = full_layers;
    LM_TRY(read_count(&c->sliding_window, file, "sliding_window", "4096", err));
    return c->sliding_window > 0 ? LM_OK : lm_refuse(err, "sliding_window: is 0; write null for no window");
}

lm_status lm_config_read_model_type(lm_model_config *c, const json_t *file, lm_error *err) {
    int type;
    LM_TRY(read_name(&type, file, "model_type", model_types, err));
    c->family = type == ARGONNE ? LM_FAMILY_LLAMA : (lm_family)type;
    return read_switch(&c->tie_word_embeddings, file, "tie_word_embeddings", type == ARGONNE ? "true" : "false", err);
}

lm_status lm_config_read_family(lm_model_config *c, const json_t *file, lm_error *err) {
    if (c->family == LM_FAMILY_LLAMA) {
        LM_TRY(read_switch(&c->output_bias, file, "attention_bias", "false", err));
        LM_TRY(read_switch(&c->mlp_bias, file, "mlp_bias", "false", err));
    }
    c->qkv_bias = c->output_bias || c->family == LM_FAMILY_QWEN2;
    LM_TRY(read_window(c, file, err));
    LM_TRY(check_layer_types(c, file, err));
    return read_scaling(&c->rope_scaling, file, err);
}

/* transformers 4 reads rope_theta and rope_scaling, and 5 has both in rope_parameters. */
static void add_rope(json_t *file, const lm_model_config *c) {
    lm_rope_type type = c->rope_scaling.rope_type;
    json_t *rope = json_pack("{s:s}", "rope_type", rope_types[type]);
    for (int i = 0; i < LM_COUNT_OF(scaling_keys) && i < scaling_key_counts[type]; i++)
        json_object_set_new(rope, scaling_keys[i].name, lm_option_json(&scaling_keys[i], &c->rope_scaling));
    if (type != LM_ROPE_DEFAULT) json_object_set_new(file, "rope_scaling", json_copy(rope));
    json_object_set_new(rope, "rope_theta", json_real(c->rope_theta));
    json_object_set_new(file, "rope_parameters", rope);
}

const char *lm_model_class_name(const lm_model_config *config) {
    return class_names[config->family];
}

json_t *lm_config_family_json(const lm_model_config *c) {
    json_t *file = json_pack("{s:[s], s:s, s:s}", "architectures", lm_model_class_name(c), "model_type",
                             model_types[c->family], "hidden_act", "silu");
    if (c->family == LM_FAMILY_LLAMA) {
        json_object_set_new(file, "attention_bias", json_boolean(c->output_bias));
        json_object_set_new(file, "mlp_bias", json_boolean(c->mlp_bias));
    } else {
        json_object_set_new(file, "sliding_window", c->sliding_window ? json_integer(c->sliding_window) : json_null());
    }
    if (c->family == LM_FAMILY_QWEN2) {
        json_object_set_new(file, "use_sliding_window", json_boolean(c->sliding_window > 0));
        if (c->sliding_window > 0) json_object_set_new(file, "max_window_layers", json_integer(c->max_window_layers));
    }
    json_object_set_new(file, "tie_word_embeddings", json_boolean(c->tie_word_embeddings));
    add_rope(file, c);
    return file;
}

const char *lm_config_family_difference(const lm_model_config *a, const lm_model_config *b) {
    static const char *const names[] = {"model_type",        "attention_bias",      "mlp_bias",    "sliding_window",
                                        "max_window_layers", "tie_word_embeddings", "rope_scaling"};
    json_t *first = lm_config_family_json(a), *second = lm_config_family_json(b);
    const char *found = NULL;
    for (int i = 0; i < LM_COUNT_OF(names) && !found; i++) {
        json_t *x = json_object_get(first, names[i]), *y = json_object_get(second, names[i]);
        if ((x || y) && !json_equal(x, y)) found = names[i];
    }
    json_decref(first);
    json_decref(second);
    return found;
}
