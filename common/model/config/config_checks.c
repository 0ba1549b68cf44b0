#include "common/model/config/config_checks.h"

#include <stdlib.h>
#include <strings.h>

#include "common/base/memory.h"
#include "common/base/paths.h"
#include "common/base/spelling.h"
#include "common/model/config/families.h"
#include "common/model/config/layers_key.h"
#include "kernels/tensor.h"

/* From v_norm on, these are keys of later Argonne models. */
static const lm_key_value unsupported_features[] = {
    {"partial_rotary_factor", "1.0"},
    {"quantization_config", "null"},
    {"v_norm", "false"},
    {"sandwich_norm", "false"},
    {"logit_softcap", "0"},
    {"interleaved_local_attention", "false"},
    {NULL},
};

/* transformers reads these keys in each of our families, and computes another function unless they have this value. */
static const lm_key_value read_by_transformers[] = {
    {"is_causal", "true"},           {"is_encoder_decoder", "false"},  {"attention_chunk_size", "null"},
    {"num_kv_shared_layers", "0"},   {"per_layer_config", "{}"},       {"text_config", "null"},
    {"configuration_files", "null"}, {"transformers_weights", "null"}, {NULL},
};

/* transformers ignores these keys of published configs, but any other value asks for something that we do not train. */
static const lm_key_value harmless_values[] = {
    {"rope_interleaved", "false"},
    {"use_mrope", "false"},
    {"add_cross_attention", "false"},
    {"tie_encoder_decoder", "false"},
    {"pruned_heads", "{}"},
    {"bias", "false"},
    {"hidden_dropout", "0"},
    {"mtp_loss_weight", "0"},
    {"mtp_horizon", "1"},
    {"hidden_dropout_prob", "0"},
    {"attention_probs_dropout_prob", "0"},
    {"embd_pdrop", "0"},
    {"resid_pdrop", "0"},
    {NULL},
};

/* The z-loss belongs to a run and not to its model, so it is an option of lm-train. */
static const lm_key_value z_loss_keys[] = {{"z_loss_weight", "0"}, {NULL}};

/* Every family accepts these keys beside the common ones, if only to check that they repeat what it does anyway. */
static const char ACCEPTED_KEYS[] =
    "model_type hidden_act qk_norm tie_word_embeddings attention_bias mlp_bias sliding_window use_sliding_window "
    "max_window_layers "
    "layer_types rope_parameters rope_scaling original_max_position_embeddings max_sequence_length bos_token_id "
    "eos_token_id pad_token_id " LM_LAYERS_KEY " " LM_CHECKSUM_KEY " " LM_EXPORT_FILES_KEY " " LM_UNCHECKED_KEY;
/* Every rope_type accepts these keys in a nest. */
static const char ROPE_KEYS[] =
    "type rope_type rope_theta partial_rotary_factor factor original_max_position_embeddings";
static const char HARMLESS_KEYS[] =
    /* These say where the file came from. */
    "architectures auto_map name_or_path model_name transformers_version transformers.js_config tokenizer_class "
    "is_llama_config unsloth_fixed unsloth_version "
    /* These say how PyTorch stores and runs the model. */
    "dtype torch_dtype use_bfloat16 use_cache pretraining_tp attn_implementation use_flash_attention "
    "gradient_checkpointing use_gradient_checkpointing chunk_size_feed_forward torchscript tf_legacy_loss return_dict "
    "output_attentions output_hidden_states output_past is_decoder cross_attention_hidden_size "
    "use_flash_attn cache_implementation keys_to_ignore_at_inference "
    /* These repeat settings of the tokenizer. */
    "model_max_length tokenizer_model_max_length tokenizer_padding_side mask_token_id "
    /* These belong to other tasks, and to a feature that is refused by its own switch. */
    "id2label label2id num_labels problem_type finetuning_task task_specific_params prefix sep_token_id unk_token_id "
    "decoder_start_token_id local_attention_window "
    /* transformers 4 saved the defaults of generate() here. */
    "max_length min_length do_sample early_stopping num_beams num_beam_groups diversity_penalty temperature top_k "
    "top_p typical_p repetition_penalty length_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size bad_words_ids "
    "num_return_sequences output_scores return_dict_in_generate forced_bos_token_id forced_eos_token_id "
    "remove_invalid_values exponential_decay_length_penalty suppress_tokens begin_suppress_tokens max_new_tokens min_p";

/* Argonne's configs state each of these sizes twice. */
static const char *const aliases[][2] = {{"n_embd", "hidden_size"},
                                         {"n_layer", "num_hidden_layers"},
                                         {"n_head", "num_attention_heads"},
                                         {"block_size", "max_position_embeddings"}};

/* A folder's unknown keys are ignored, so a slip in a known one would silently give its default. */
static lm_status check_near_miss(json_t *file, const char *absent, lm_error *err) {
    const char *name;
    json_t *value;
    if (json_object_get(file, absent)) return LM_OK;
    json_object_foreach(file, name, value) {
        if (lm_edit_distance(name, absent) <= 2)
            return lm_refuse(err, "%s: unknown key, and %s is absent; mend its spelling, or remove it", name, absent);
    }
    return LM_OK;
}

lm_status lm_config_check_spelling(json_t *file, lm_error *err) {
    for (const lm_option *key = lm_config_common_keys; key->name; key++)
        LM_TRY(check_near_miss(file, key->name, err));
    return check_near_miss(file, "tie_word_embeddings", err);
}

lm_status lm_config_check_supported(const lm_model_config *config, const json_t *file, lm_error *err) {
    static const char *const names_of_silu[] = {"silu", "swish", NULL};
    static const lm_key_value no_qk_norm[] = {{"qk_norm", "false"}, {NULL}}; /* Later Argonne models have this key. */
    LM_TRY(lm_config_read_name(&(int){0}, file, "hidden_act", names_of_silu, err));
    if (config->qk_norm == LM_QK_NORM_NONE) LM_TRY(lm_config_check_fixed(file, no_qk_norm, err));
    return lm_config_check_fixed(file, unsupported_features, err);
}

static bool is_top_level_key(const lm_model_config *config, const char *name) {
    for (const lm_option *key = lm_config_common_keys; key->name; key++)
        if (strcmp(name, key->name) == 0) return true;
    return lm_is_listed(ACCEPTED_KEYS, name) || lm_family_lists_key(lm_family_of(config), name) ||
           lm_config_find_key(unsupported_features, name);
}

/* `name` is a class, or in auto_map a module and its class. Older configs write LLaMA. */
static bool is_class_of(const lm_family *family, const char *name, bool has_model_type) {
    const char *dot = strrchr(name, '.'), *other = family->other_class_stem;
    size_t stem = strlen(family->class_name) - strlen("ForCausalLM");
    name = dot ? dot + 1 : name;
    if (has_model_type && other && strncmp(name, other, strlen(other)) == 0) return true;
    return strncasecmp(name, family->class_name, stem) == 0 && lm_is_listed("ForCausalLM Model Config", name + stem);
}

static lm_status check_class(const lm_model_config *config, const json_t *file, const char *key, const json_t *value,
                             lm_error *err) {
    const lm_family *family = lm_family_of(config);
    const char *name = json_string_value(value);
    bool has_type = lm_config_member(file, "model_type") != NULL;
    if (!name || is_class_of(family, name, has_type)) return LM_OK;
    return lm_refuse(err, "%s: %.80s is another class than %s; %s", key, name, family->class_name,
                     has_type ? "remove the key, or change model_type" : "state the model's model_type");
}

static lm_status check_classes(const lm_model_config *config, const json_t *file, lm_error *err) {
    json_t *classes = json_object_get(file, "architectures"), *value;
    const char *key;
    size_t index;
    LM_TRY(check_class(config, file, "architectures", classes, err));
    json_array_foreach(classes, index, value) {
        LM_TRY(check_class(config, file, "architectures", value, err));
    }
    json_object_foreach(json_object_get(file, "auto_map"), key, value) {
        if (lm_is_listed("AutoConfig AutoModel AutoModelForCausalLM", key))
            LM_TRY(check_class(config, file, "auto_map", value, err));
    }
    return LM_OK;
}

/* lmsuite reads RoPE's keys at either level, where transformers reads each at only one. */
static lm_status check_rope_levels(const lm_model_config *config, const json_t *file, lm_error *err) {
    const json_t *scaling = json_object_get(file, "rope_scaling");
    const char *key;
    json_t *value;
    json_object_foreach((json_t *)file, key, value) {
        bool must_be_nested = lm_is_listed("rope_type factor low_freq_factor high_freq_factor", key) ||
                              (lm_rope_reads_key(&config->rope_scaling, key) && !is_top_level_key(config, key));
        if (must_be_nested && !json_is_null(value))
            return lm_refuse(err, "%s: is outside rope_parameters; move it there, or remove it", key);
    }
    for (int i = 0; i < LM_ROPE_NESTS; i++) {
        json_object_foreach(json_object_get(file, lm_rope_nests[i]), key, value) {
            if (json_is_object(value) || (is_top_level_key(config, key) && !lm_is_listed(ROPE_KEYS, key)))
                return lm_refuse(err, "%s.%.60s: is not supported there; move or remove it", lm_rope_nests[i], key);
        }
    }
    json_object_foreach(json_object_size(scaling) ? json_object_get(file, "rope_parameters") : NULL, key, value) {
        bool is_type = lm_is_listed("type rope_type", key);
        bool is_repeated = is_type ? json_object_get(scaling, "type") || json_object_get(scaling, "rope_type")
                                   : json_object_get(scaling, key) || json_object_get(file, key);
        if (!is_repeated)
            return lm_refuse(err, "rope_parameters.%.60s: transformers drops it beside rope_scaling; merge the two",
                             key);
    }
    return LM_OK;
}

lm_status lm_config_check_published(const lm_model_config *config, const json_t *file, lm_error *err) {
    /* transformers takes this null for false. */
    if (json_is_null(json_object_get(file, "is_causal")))
        return lm_refuse(err, "is_causal: null is not supported; it must be true");
    LM_TRY(lm_config_check_fixed(file, read_by_transformers, err));
    if (!lm_config_member(file, "model_type")) LM_TRY(check_classes(config, file, err));
    return check_rope_levels(config, file, err);
}

static bool is_known(const lm_model_config *config, const char *key) {
    for (int i = 0; i < LM_COUNT_OF(aliases); i++)
        if (strcmp(key, aliases[i][0]) == 0) return true;
    return key[0] == '_' || is_top_level_key(config, key) || lm_is_listed(HARMLESS_KEYS, key) ||
           lm_config_find_key(read_by_transformers, key) || lm_config_find_key(harmless_values, key) ||
           lm_config_find_key(z_loss_keys, key);
}

/* The message names all unknown keys at once, since a config of another code base has several. */
static lm_status refuse_unknown_keys(const lm_model_config *config, const json_t *file, lm_error *err) {
    lm_path names = {0};
    const char *key;
    json_t *value;
    json_object_foreach((json_t *)file, key, value) {
        if (!is_known(config, key)) names = lm_path_of("%s, %.60s", names.text, key);
    }
    for (int i = 0; i < LM_ROPE_NESTS; i++) {
        json_object_foreach(json_object_get(file, lm_rope_nests[i]), key, value) {
            if (!lm_is_listed(ROPE_KEYS, key) && !lm_rope_reads_key(&config->rope_scaling, key))
                names = lm_path_of("%s, %s.%.60s", names.text, lm_rope_nests[i], key);
        }
    }
    if (!names.text[0]) return LM_OK;
    return lm_refuse(err,
                     "%.300s: unknown to this model, which would be trained without; use transformers' name for each "
                     "key, or remove it",
                     names.text + strlen(", "));
}

/* A family ignores the switches of the others, so they may only repeat what it does anyway. */
static lm_status check_other_families_keys(const lm_model_config *c, const json_t *file, lm_error *err) {
    const lm_family *family = lm_family_of(c);
    bool slides = c->sliding_window > 0;
    const lm_key_value implied[] = {{"attention_bias", c->qkv_bias ? "true" : "false"},
                                    {"mlp_bias", "false"},
                                    {"qk_norm", c->qk_norm != LM_QK_NORM_NONE ? "true" : "false"},
                                    {"use_sliding_window", slides ? "true" : "false"},
                                    {"max_window_layers", slides && !family->slides_only_without_rope ? "0" : NULL}};
    for (int i = 0; i < LM_COUNT_OF(implied); i++) {
        if (!implied[i].value || lm_family_lists_key(family, implied[i].key)) continue;
        if (lm_config_check_fixed(file, (lm_key_value[]){implied[i], {NULL}}, err))
            return lm_refuse(err, "%s in model_type %s", err->message, family->model_type);
    }
    return LM_OK;
}

lm_status lm_config_check_unread(const lm_model_config *config, const json_t *file, lm_error *err) {
    LM_TRY(refuse_unknown_keys(config, file, err));
    LM_TRY(lm_config_check_fixed(file, harmless_values, err));
    if (lm_config_check_fixed(file, z_loss_keys, err))
        return lm_refuse(err, "%s, so remove it and give the value to lm-train as --z_loss", err->message);
    LM_TRY(check_other_families_keys(config, file, err));
    for (int i = 0; i < LM_COUNT_OF(aliases); i++) {
        const json_t *alias = lm_config_member(file, aliases[i][0]), *value = json_object_get(file, aliases[i][1]);
        if (alias && !lm_json_same_value(alias, value))
            return lm_refuse(err, "%s: is not read; state the value as %s", aliases[i][0], aliases[i][1]);
    }
    return check_classes(config, file, err);
}
