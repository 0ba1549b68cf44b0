#include "common/model/config/families.h"

#include <inttypes.h>

#include "common/base/memory.h"
#include "common/base/spelling.h"
#include "kernels/tensor.h"

/* The defaults are those of each config class in transformers. Mistral and Qwen2 keep a LLaMA's defaults for
 * num_key_value_heads and max_position_embeddings, under which released versions have trained them.
 *
 * transformers warns of a faulty pattern in any large tokenizer if no version is stated, or if a Mistral states one
 * below 5. The other rows state the first version that has the class and reads head_dim. */
static const lm_family families[] = {
    /* This is row LM_FAMILY_LLAMA, which is also the default. */
    {"llama", "LlamaForCausalLM", "4.43.0",
     .keys = {{"max_position_embeddings", "2048"}, {"attention_bias", "false"}, {"mlp_bias", "false"}},
     .heads_divide_hidden_size = true, .other_class_stem = "Argonne"},
    {"mistral", "MistralForCausalLM", "5.0.0", .keys = {{"sliding_window", "4096"}}},
    /* A Qwen2 is exported as a LLaMA if it has another tokenizer, so it must have a LLaMA's shape. */
    {"qwen2", "Qwen2ForCausalLM", "4.43.0",
     .keys = {{"use_sliding_window", "false"}, {"sliding_window", "4096"}, {"max_window_layers", "28"}},
     .qkv_bias = true, .heads_divide_hidden_size = true, .forces_qwen_tokenizer = true},
    {"qwen3", "Qwen3ForCausalLM", "4.51.0",
     .keys = {{"num_key_value_heads", "32"},
              {"head_dim", "128"},
              {"max_position_embeddings", "32768"},
              {"attention_bias", "false"},
              {"use_sliding_window", "false"},
              {"sliding_window", "4096"},
              {"max_window_layers", "28"}},
     .qk_norm = LM_QK_NORM_PER_HEAD},
    {"olmo2", "Olmo2ForCausalLM", "4.48.0",
     .keys = {{"rms_norm_eps", "1e-5"}, {"max_position_embeddings", "2048"}, {"attention_bias", "false"}},
     .qk_norm = LM_QK_NORM_FULL_WIDTH, .post_norm = true},
    {"smollm3", "SmolLM3ForCausalLM", "4.53.0",
     .keys = {{"num_key_value_heads", "4"},
              {"rope_theta", "2000000"},
              {"max_position_embeddings", "32768"},
              {"tie_word_embeddings", "true"},
              {"attention_bias", "false"},
              {"mlp_bias", "false"},
              {"use_sliding_window", "false"},
              {"sliding_window", NULL},
              {"no_rope_layers", NULL},
              {"no_rope_layer_interval", "4"}},
     .slides_only_without_rope = true},
    {"argonne2", .keys = {{"tie_word_embeddings", "true"}}, .is_saved_as_llama = true},
};

const lm_family *lm_family_of(const lm_model_config *config) {
    return &families[config->family];
}

bool lm_family_lists_key(const lm_family *family, const char *key) {
    return lm_config_find_key(family->keys, key) != NULL;
}

/* A null means the default, except where transformers gives it a meaning: a key/value head for each query head, or no
 * window. */
static lm_status read_key(void *values, const lm_family *family, lm_option key, const json_t *file, lm_error *err) {
    const lm_key_value *listed = lm_config_find_key(family->keys, key.name);
    bool null_has_meaning = lm_is_listed("num_key_value_heads sliding_window", key.name);
    if (listed && !(null_has_meaning && json_object_get(file, key.name))) key.fallback = listed->value;
    return lm_config_read_key(values, &key, file, err);
}

/* `value` stays as it is if the family does not read the key. */
static lm_status read_optional(void *value, const lm_family *family, lm_option key, const json_t *file, lm_error *err) {
    return lm_family_lists_key(family, key.name) ? read_key(value, family, key, file, err) : LM_OK;
}

#define SWITCH(key) ((lm_option){.name = (key), .type = LM_OPT_SWITCH})
#define COUNT(key, least) ((lm_option){.name = (key), .type = LM_OPT_COUNT, .min = (least)})

/* Despite its name, no_rope_layers has a 1 for each layer that has RoPE. The interval decides where there is no list,
 * and also for any layers that --no_of_decoder_layers adds. */
static lm_status read_rope_layers(lm_model_config *c, const lm_family *family, const json_t *file, lm_error *err) {
    if (!lm_family_lists_key(family, "no_rope_layers")) return LM_OK;
    const json_t *list = lm_config_member(file, "no_rope_layers");
    int64_t interval = 0;
    LM_TRY(read_optional(&interval, family, COUNT("no_rope_layer_interval", list ? 0 : 1), file, err));
    if (list && (int64_t)json_array_size(list) < c->num_hidden_layers)
        return lm_refuse(err, "no_rope_layers: must list all %" PRId64 " layers; complete it, or remove it",
                         c->num_hidden_layers);
    for (int layer = 0; layer < LM_MAX_LAYERS; layer++) {
        const json_t *entry = json_array_get(list, (size_t)layer);
        int64_t has_rope = entry ? json_is_true(entry) : interval == 0 || (layer + 1) % interval != 0;
        if (entry && !json_is_boolean(entry) && !lm_json_whole_number(entry, &has_rope))
            return lm_refuse(err, "no_rope_layers: entry %d is no whole number; write 1 for RoPE and 0 for none",
                             layer);
        c->skips_rope[layer] = !has_rope;
    }
    return LM_OK;
}

static bool layer_slides(const lm_model_config *c, int64_t layer) {
    if (lm_family_of(c)->slides_only_without_rope && lm_layer_has_rope(c, layer)) return false;
    return c->sliding_window > 0 && layer >= c->max_window_layers;
}

void lm_family_drop_unused_window(lm_model_config *c) {
    for (int64_t layer = 0; layer < c->num_hidden_layers; layer++)
        if (layer_slides(c, layer)) return;
    c->sliding_window = c->max_window_layers = 0;
}

static lm_status read_window(lm_model_config *c, const lm_family *family, const json_t *file, lm_error *err) {
    bool slides = lm_family_lists_key(family, "sliding_window");
    if (!slides && lm_config_member(file, "sliding_window"))
        return lm_refuse(err, "sliding_window: is not supported in model_type %s; it must be null", family->model_type);
    LM_TRY(read_optional(&slides, family, SWITCH("use_sliding_window"), file, err));
    if (!slides) return LM_OK;
    LM_TRY(read_optional(&c->max_window_layers, family, COUNT("max_window_layers", 0), file, err));
    if (c->max_window_layers >= c->num_hidden_layers) return LM_OK;
    LM_TRY(read_optional(&c->sliding_window, family, COUNT("sliding_window", 0), file, err));
    return c->sliding_window != 0 ? LM_OK : lm_refuse(err, "sliding_window: is 0; write null for no window");
}

/* transformers 5 also lists each layer's kind of attention. */
static lm_status check_layer_types(const lm_model_config *c, const json_t *file, lm_error *err) {
    size_t layer;
    json_t *type;
    json_array_foreach(lm_config_member(file, "layer_types"), layer, type) {
        bool slides = layer < LM_MAX_LAYERS && layer_slides(c, (int64_t)layer);
        const char *implied = slides ? "sliding_attention" : "full_attention";
        if (!json_is_string(type) || strcmp(json_string_value(type), implied) != 0)
            return lm_refuse(err,
                             "layer_types: entry %zu is not \"%s\", as the other keys imply; other patterns of layers "
                             "are not supported",
                             layer, implied);
    }
    return LM_OK;
}

lm_status lm_family_read_model_type(lm_model_config *c, const json_t *file, lm_error *err) {
    const char *names[LM_COUNT_OF(families) + 1] = {0};
    for (int i = 0; i < LM_COUNT_OF(families); i++)
        names[i] = families[i].model_type;
    return lm_config_read_name(&c->family, file, "model_type", names, err);
}

lm_status lm_family_read_keys(lm_model_config *c, const json_t *file, lm_error *err) {
    const lm_family *family = lm_family_of(c);
    for (const lm_option *key = lm_config_common_keys; key->name; key++)
        LM_TRY(read_key(c, family, *key, file, err));
    LM_TRY(read_key(&c->tie_word_embeddings, family, SWITCH("tie_word_embeddings"), file, err));
    if (family->is_saved_as_llama) c->family = LM_FAMILY_LLAMA;
    family = lm_family_of(c);

    LM_TRY(read_optional(&c->output_bias, family, SWITCH("attention_bias"), file, err));
    LM_TRY(read_optional(&c->mlp_bias, family, SWITCH("mlp_bias"), file, err));
    c->qkv_bias = c->output_bias || family->qkv_bias;
    c->qk_norm = family->qk_norm;
    c->post_norm = family->post_norm;
    LM_TRY(read_rope_layers(c, family, file, err));
    LM_TRY(read_window(c, family, file, err));
    lm_family_drop_unused_window(c);
    return check_layer_types(c, file, err);
}

static void write_optional(json_t *file, const lm_family *family, const char *key, json_t *value) {
    if (lm_family_lists_key(family, key)) json_object_set(file, key, value);
    json_decref(value);
}

json_t *lm_family_json(const lm_model_config *c) {
    const lm_family *family = lm_family_of(c);
    bool slides = c->sliding_window > 0;
    json_t *has_rope = json_array();
    for (int64_t layer = 0; layer < c->num_hidden_layers; layer++)
        json_array_append_new(has_rope, json_integer(lm_layer_has_rope(c, layer)));

    json_t *file = json_pack("{s:[s], s:s, s:s}", "architectures", family->class_name, "model_type", family->model_type,
                             "hidden_act", "silu");
    write_optional(file, family, "attention_bias", json_boolean(c->output_bias));
    write_optional(file, family, "mlp_bias", json_boolean(c->mlp_bias));
    write_optional(file, family, "sliding_window", slides ? json_integer(c->sliding_window) : json_null());
    write_optional(file, family, "use_sliding_window", json_boolean(slides));
    if (slides) write_optional(file, family, "max_window_layers", json_integer(c->max_window_layers));
    write_optional(file, family, "no_rope_layers", has_rope);
    json_object_set_new(file, "tie_word_embeddings", json_boolean(c->tie_word_embeddings));
    return file;
}
