/* A family is a `model_type` of Hugging Face transformers. Each is one row of the table in families.c. */
#pragma once

#include "common/model/config/config_keys.h"

enum { LM_MAX_FAMILY_KEYS = 16 };

typedef struct {
    const char *model_type, *class_name;
    const char *transformers_version; /* An export states this version. */

    /* The list has each optional key that the family reads, with its default, and each of lm_config_common_keys whose
     * default differs from that table's. A NULL value means that the key is read and has no default. */
    lm_key_value keys[LM_MAX_FAMILY_KEYS];

    /* No key changes these parts of the block. */
    lm_qk_norm_kind qk_norm;
    bool post_norm, qkv_bias;

    bool slides_only_without_rope; /* A sliding window applies only to the layers that skip RoPE. */
    bool heads_divide_hidden_size; /* transformers would refuse an export in which they do not. */
    bool forces_qwen_tokenizer;    /* AutoTokenizer ignores the class that the folder states. */
    bool is_saved_as_llama;        /* The model is a LLaMA once its defaults have been applied. */
    const char *other_class_stem;  /* A config may also name a class that starts with this. */
} lm_family;

const lm_family *lm_family_of(const lm_model_config *config);

/* This is true for the optional keys that the family reads, and for the common keys to which it gives a default. */
bool lm_family_lists_key(const lm_family *family, const char *key);

LM_CHECKED lm_status lm_family_read_model_type(lm_model_config *config, const json_t *file, lm_error *err);

/* This reads the common keys under the family's defaults, and then the family's optional keys. */
LM_CHECKED lm_status lm_family_read_keys(lm_model_config *config, const json_t *file, lm_error *err);

/* This drops a sliding window that no layer uses, so that equal functions have equal configs. */
void lm_family_drop_unused_window(lm_model_config *config);

/* The object has the class, the model_type and the family's optional keys. */
json_t *lm_family_json(const lm_model_config *config);
