/* The keys of config.json that config.c and family.c do not read: which are harmless, and which are refused. */
#include <stdlib.h>
#include <strings.h>

#include "common/base/memory.h"
#include "common/base/paths.h"
#include "common/base/spelling.h"
#include "common/model/config/config_keys.h"

/* transformers reads these keys in each of our families, and computes another function unless they have this value. */
static const lm_fixed_key read_by_transformers[] = {
    {"is_causal", "true"},           {"is_encoder_decoder", "false"},  {"attention_chunk_size", "null"},
    {"num_kv_shared_layers", "0"},   {"per_layer_config", "{}"},       {"text_config", "null"},
    {"configuration_files", "null"}, {"transformers_weights", "null"},
};

/* transformers ignores these keys of published configs, but any other value asks for something that we do not train. */
static const lm_fixed_key harmless_values[] = {
    {"rope_interleaved", "false"},
    {"use_mrope", "false"},
    {"add_cross_attention", "false"},
    {"tie_encoder_decoder", "false"},
    {"pruned_heads", "{}"},
    {"bias", "false"},
    {"hidden_dropout", "0"},
    {"z_loss_weight", "0"},
    {"mtp_loss_weight", "0"},
    {"mtp_horizon", "1"},
    {"hidden_dropout_prob", "0"},
    {"attention_probs_dropout_prob", "0"},
    {"embd_pdrop", "0"},
    {"resid_pdrop", "0"},
};

static const char FAMILY_KEYS[] =
    "model_type tie_word_embeddings attention_bias mlp_bias sliding_window use_sliding_window max_window_layers "
    "layer_types rope_parameters rope_scaling original_max_position_embeddings max_sequence_length bos_token_id "
    "eos_token_id pad_token_id " LM_LAYERS_KEY " " LM_CHECKSUM_KEY " " LM_EXPORT_FILES_KEY " " LM_UNCHECKED_KEY;
static const char ROPE_KEYS[] = "type rope_type rope_theta partial_rotary_factor factor low_freq_factor "
                                "high_freq_factor original_max_position_embeddings";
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

static const char *const rope_nests[] = {"rope_parameters", "rope_scaling"};

/* `name` is a class, or in auto_map a module and its class. Older configs write LLaMA. */
static bool is_class_of(const lm_model_config *config, const char *name) {
    const char *own = lm_model_class_name(config), *dot = strrchr(name, '.');
    size_t stem = strlen(own) - strlen("ForCausalLM");
    name = dot ? dot + 1 : name;
    if (config->family == LM_FAMILY_LLAMA && strncmp(name, "Argonne", strlen("Argonne")) == 0) return true;
    return strncasecmp(name, own, stem) == 0 && lm_is_listed("ForCausalLM Model Config", name + stem);
}

static lm_status check_class(const lm_model_config *config, const json_t *file, const char *key, const json_t *value,
                             lm_error *err) {
    const char *name = json_string_value(value);
    bool has_type = lm_config_member(file, "model_type") != NULL;
    if (!name || (is_class_of(config, name) && (has_type || !strstr(name, "Argonne")))) return LM_OK;
    return lm_refuse(err, "%s: %.80s is another class than %s; %s", key, name, lm_model_class_name(config),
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

/* config.c reads RoPE's keys at either level, where transformers reads each at only one. */
static lm_status check_rope_levels(const json_t *file, lm_error *err) {
    const json_t *scaling = json_object_get(file, "rope_scaling");
    const char *key;
    json_t *value;
    json_object_foreach((json_t *)file, key, value) {
        if (lm_is_listed("rope_type factor low_freq_factor high_freq_factor", key) && !json_is_null(value))
            return lm_refuse(err, "%s: is outside rope_parameters; move it there, or remove it", key);
    }
    for (int i = 0; i < LM_COUNT_OF(rope_nests); i++) {
        json_object_foreach(json_object_get(file, rope_nests[i]), key, value) {
            bool is_misplaced = lm_config_has_key(key) || lm_is_listed(FAMILY_KEYS, key);
            if (json_is_object(value) || (is_misplaced && !lm_is_listed(ROPE_KEYS, key)))
                return lm_refuse(err, "%s.%.60s: is not supported there; move or remove it", rope_nests[i], key);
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
    LM_TRY(lm_config_check_fixed(file, read_by_transformers, LM_COUNT_OF(read_by_transformers), err));
    if (!lm_config_member(file, "model_type")) LM_TRY(check_classes(config, file, err));
    return check_rope_levels(file, err);
}

static bool is_known(const char *key) {
    for (int i = 0; i < LM_COUNT_OF(aliases); i++)
        if (strcmp(key, aliases[i][0]) == 0) return true;
    return key[0] == '_' || lm_config_has_key(key) || lm_is_listed(FAMILY_KEYS, key) ||
           lm_is_listed(HARMLESS_KEYS, key) ||
           lm_config_is_fixed(key, read_by_transformers, LM_COUNT_OF(read_by_transformers)) ||
           lm_config_is_fixed(key, harmless_values, LM_COUNT_OF(harmless_values));
}

static bool is_used_by_rope(const lm_model_config *config, const char *key) {
    if (lm_is_listed("low_freq_factor high_freq_factor", key)) return config->rope_scaling.rope_type == LM_ROPE_LLAMA3;
    return lm_is_listed(ROPE_KEYS, key);
}

/* All are named at once, since a config of another code base has several. */
static lm_status refuse_unknown_keys(const lm_model_config *config, const json_t *file, lm_error *err) {
    lm_path names = {0};
    const char *key;
    json_t *value;
    json_object_foreach((json_t *)file, key, value) {
        if (!is_known(key)) names = lm_path_of("%s, %.60s", names.text, key);
    }
    for (int i = 0; i < LM_COUNT_OF(rope_nests); i++) {
        json_object_foreach(json_object_get(file, rope_nests[i]), key, value) {
            if (!is_used_by_rope(config, key)) names = lm_path_of("%s, %s.%.60s", names.text, rope_nests[i], key);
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
    const lm_fixed_key biases[] = {{"attention_bias", c->family == LM_FAMILY_QWEN2 ? "true" : "false"},
                                   {"mlp_bias", "false"}};
    const lm_fixed_key window[] = {{"use_sliding_window", c->sliding_window > 0 ? "true" : "false"},
                                   {"max_window_layers", "0"}};
    lm_status status = c->family == LM_FAMILY_LLAMA ? LM_OK : lm_config_check_fixed(file, biases, 2, err);
    if (!status && c->family != LM_FAMILY_QWEN2)
        status = lm_config_check_fixed(file, window, c->sliding_window > 0 ? 2 : 1, err);
    return status ? lm_refuse(err, "%s in a %s", err->message, lm_model_class_name(c)) : LM_OK;
}

lm_status lm_config_check_unread(const lm_model_config *config, const json_t *file, lm_error *err) {
    LM_TRY(refuse_unknown_keys(config, file, err));
    LM_TRY(lm_config_check_fixed(file, harmless_values, LM_COUNT_OF(harmless_values), err));
    LM_TRY(check_other_families_keys(config, file, err));
    for (int i = 0; i < LM_COUNT_OF(aliases); i++) {
        const json_t *alias = lm_config_member(file, aliases[i][0]), *value = json_object_get(file, aliases[i][1]);
        if (alias && !lm_json_same_value(alias, value))
            return lm_refuse(err, "%s: is not read; state the value as %s", aliases[i][0], aliases[i][1]);
    }
    return check_classes(config, file, err);
}
