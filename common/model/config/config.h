/* A model's shape and architecture are those that a Hugging Face config.json gives. */
#pragma once

#include "common/base/json.h"
#include "common/formats/tokenizer_files.h"
#include "common/model/config/rope.h"
#include "common/model/linear/linear.h"

/* Every config.json that we write has the checksum of its other keys under this one. */
#define LM_CHECKSUM_KEY "lmsuite_checksum"
/* An export has the checksums of its other files here. */
#define LM_EXPORT_FILES_KEY "lmsuite_files"

/* QK-norm is an RMSNorm of the queries and of the keys, applied before RoPE. */
typedef enum {
    LM_QK_NORM_NONE,
    LM_QK_NORM_PER_HEAD,   /* Each head is normalised alone, and all heads share one weight of [head_dim]. */
    LM_QK_NORM_FULL_WIDTH, /* All heads are normalised together, with a weight of [heads * head_dim]. */
} lm_qk_norm_kind;

/* The limits keep every product of sizes far inside 64 bits. */
enum { LM_MAX_VOCABULARY = 1 << 24, LM_MAX_WIDTH = 1 << 18, LM_MAX_LAYERS = 1024, LM_MAX_HEADS = 1024 };
enum { LM_MAX_EOS_IDS = 32 };
enum { LM_FAMILY_LLAMA = 0 };

typedef struct {
    int family; /* This is a row of the table in families.c. The model's code reads only the members below. */
    int64_t vocab_size, hidden_size, intermediate_size, num_hidden_layers;
    int64_t num_attention_heads, num_key_value_heads, head_dim;
    double rms_norm_eps, rope_theta;
    lm_rope_scaling rope_scaling;
    bool tie_word_embeddings;
    bool qkv_bias, output_bias, mlp_bias; /* These add biases to q, k and v; to o; and to gate, up and down. */
    lm_qk_norm_kind qk_norm;
    /* A post-norm block has no norm before a branch. Its post_attention_layernorm and post_feedforward_layernorm act on
     * the branches' outputs, before these join the residual stream. */
    bool post_norm;
    bool skips_rope[LM_MAX_LAYERS];
    /* Attention never slides here, so lm_model_config_check_length refuses a sequence that is longer than the window.
     * A window of 0 means none, and the first max_window_layers layers have none. */
    int64_t sliding_window, max_window_layers;
    lm_linear_config linear;

    /* The members below do not change the model's function. */
    int64_t max_position_embeddings;
    double initializer_range;
    double residual_initializer_range; /* This key is ours, and gives o_proj's and down_proj's standard deviation. */
    double attention_dropout;          /* This drops softmax weights in training. */
    double dropout;                    /* This drops from the embedding and from both branches of a block. */
    int64_t bos_token_id, eos_token_id, pad_token_id; /* An id of -1 means none. */
    int64_t eos_token_ids[LM_MAX_EOS_IDS];            /* Each ends a generation, and eos_token_id is the first. */
    int eos_token_count;

    /* A run that began before --model_config's keys were checked resumes with them, and its checkpoints say so. */
    bool has_unchecked_keys;      /* This file was accepted without the checks. */
    bool may_have_unchecked_keys; /* This file belongs to a checkpoint of such a run. */
} lm_model_config;

static inline bool lm_layer_has_rope(const lm_model_config *config, int64_t layer) {
    return !config->skips_rope[layer];
}

const char *lm_model_class_name(const lm_model_config *config);

bool lm_model_config_is_eos(const lm_model_config *config, int64_t id);
/* The result is eos_token_id as files have it: null, a number or a list. */
json_t *lm_model_config_eos_json(const lm_model_config *config);

/* This refuses a sequence that is longer than a sliding window, within which attention is the full one that we compute.
 * `flag` names what set the length. */
LM_CHECKED lm_status lm_model_config_check_length(const lm_model_config *config, int64_t length, const char *flag,
                                                  lm_error *err);

/* This reads a model folder's file, and refuses by name whatever would make transformers compute another function. */
LM_CHECKED lm_status lm_model_config_load(lm_model_config *config, const char *path, lm_error *err);

/* This reads a --model_config, and also refuses every key that is not known to be harmless. `resumed` is the config of
 * the checkpoint that the run resumes from, or NULL. */
LM_CHECKED lm_status lm_model_config_load_strictly(lm_model_config *config, const char *path,
                                                   const lm_model_config *resumed, lm_error *err);

/* This adds the end ids of a generation_config.json, and the special ids that the config lacks. */
LM_CHECKED lm_status lm_model_config_add_generation(lm_model_config *config, const char *path, lm_error *err);

/* This fills in the sizes that are LM_UNSET, and refuses those that do not fit together. */
LM_CHECKED lm_status lm_model_config_derive(lm_model_config *config, lm_error *err);

/* The file has the spellings of both transformers 4 and 5. `dtype` names the type of the weights beside it. */
LM_CHECKED lm_status lm_model_config_save(const lm_model_config *config, const char *path, const char *dtype,
                                          lm_error *err);

/* The result has the keys that decide the model's function and its random weights, without the linear layers' form and
 * the dropout, which are lm-train's options. Run records store this, so a new key must be absent from it for the models
 * that load today. */
json_t *lm_model_config_identity(const lm_model_config *config);

/* This refuses a model whose function depends on a key that transformers does not have. */
LM_CHECKED lm_status lm_model_config_check_stock(const lm_model_config *config, const char *folder, lm_error *err);

/* This is true if lm_model_config_save wrote the file, and no value has been changed since. */
bool lm_model_config_is_ours(const char *path);

/* The result is the first key under which two configs give different functions, or NULL. The linear layers' form is not
 * compared. */
const char *lm_model_config_difference(const lm_model_config *a, const lm_model_config *b);

/* This takes the special ids from the tokenizer, if there is one, and drops those outside the vocabulary. */
void lm_model_config_use_tokenizer(lm_model_config *config, const lm_tokenizer_files *tokenizer);
