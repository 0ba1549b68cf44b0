/* A LLaMA's shape, as a Hugging Face config.json gives it. */
#pragma once

#include "common/base/json.h"
#include "common/formats/tokenizer_files.h"
#include "common/model/config/rope.h"

/* What each of a block's seven projections is made of, with A [rank, inputs] and B [outputs, rank]. */
typedef enum {
    LM_LAYERS_DENSE,    /* y = W x */
    LM_LAYERS_LOW_RANK, /* y = scale B A drop(x) */
    LM_LAYERS_LORA,     /* y = W x + scale B A drop(x), with W frozen */
    LM_LAYERS_SLTRAIN,  /* y = (scale B A + S) x, with S sparse on a fixed support */
    LM_LAYERS_GOLORE,   /* y = W x - B A drop(x), with W frozen; the factor on the smaller side is a frozen basis */
} lm_layer_form;

extern const char *const lm_layer_form_names[]; /* ends with NULL */

/* How a new model's factors start. Kaiming(c) is uniform within 1 / sqrt(c); A takes c = inputs, and B c = rank. */
typedef enum {
    LM_FACTORS_USUAL,  /* A and sparse values Kaiming; B Kaiming in low-rank layers, else 0; both 0 in GoLore's */
    LM_FACTORS_XAVIER, /* normal, with variance 2 / (rows + cols) */
    LM_FACTORS_ALONE,  /* both Kaiming, and a W that is not loaded is 0 */
} lm_factor_start;

/* Zeroed means dense. */
typedef struct {
    lm_layer_form form;
    int64_t rank;       /* GoLore's is cut to a projection's smaller side */
    double scale;       /* -1 in GoLore's */
    bool train_scaling; /* the scale is tanh(z) instead, with one trained z a projection, at first 1 */
    double sp_ratio;    /* S has floor(sp_ratio * outputs * inputs) entries */

    /* These leave the model's function alone. */
    bool freeze_a;
    lm_factor_start start;
    double dropout; /* drop(), in training */
} lm_linear_config;

/* Where a checkpoint's config.json has the layers, unless they are dense. */
#define LM_LAYERS_KEY "lmsuite_layers"
/* Every config.json that we write has the checksum of its other keys under this one. */
#define LM_CHECKSUM_KEY "lmsuite_checksum"
/* An export has the checksums of its other files here. */
#define LM_EXPORT_FILES_KEY "lmsuite_files"

static inline bool lm_layers_have_weight(const lm_linear_config *layers) {
    return layers->form != LM_LAYERS_LOW_RANK && layers->form != LM_LAYERS_SLTRAIN;
}

static inline int64_t lm_layers_sparse_count(const lm_linear_config *layers, int64_t outputs, int64_t inputs) {
    return (int64_t)((double)(outputs * inputs) * layers->sp_ratio);
}

/* The class of transformers that runs the model. Qwen2 has biases in q, k and v. */
typedef enum { LM_FAMILY_LLAMA, LM_FAMILY_MISTRAL, LM_FAMILY_QWEN2 } lm_family;

enum { LM_MAX_EOS_IDS = 32 };

typedef struct {
    lm_family family;
    int64_t vocab_size, hidden_size, intermediate_size, num_hidden_layers;
    int64_t num_attention_heads, num_key_value_heads, head_dim;
    double rms_norm_eps, rope_theta;
    lm_rope_scaling rope_scaling;
    bool tie_word_embeddings;
    bool attention_bias, mlp_bias; /* a LLaMA's: in q, k, v and o; in gate, up and down */
    int64_t sliding_window;    /* 0: none. Only rows that fit in it are computed: see lm_model_config_check_length */
    int64_t max_window_layers; /* Qwen2's: the leading layers, which have no window */
    lm_linear_config linear;

    /* These leave the model's function alone. */
    int64_t max_position_embeddings;
    double initializer_range;
    double residual_initializer_range; /* our own key: the o and down projections' standard deviation */
    double attention_dropout;          /* of the softmax weights, in training */
    double dropout;                    /* of the embedding and of both branches of a block, in training */
    int64_t bos_token_id, eos_token_id, pad_token_id; /* -1: none */
    int64_t eos_token_ids[LM_MAX_EOS_IDS];            /* all that end a generation: eos_token_id, then any others */
    int eos_token_count;

    /* A run that began before --model_config's keys were checked resumes with them, and its checkpoints say so. */
    bool has_unchecked_keys;      /* this file was let through */
    bool may_have_unchecked_keys; /* this file is the checkpoint of such a run */
} lm_model_config;

const char *lm_model_class_name(const lm_model_config *config);

bool lm_model_config_is_eos(const lm_model_config *config, int64_t id);
/* eos_token_id as files have it: null, a number or a list. */
json_t *lm_model_config_eos_json(const lm_model_config *config);

/* Refuses rows of more positions than a sliding window, within which attention is the full one that we compute.
 * `flag` names what set the length. */
LM_CHECKED lm_status lm_model_config_check_length(const lm_model_config *config, int64_t length, const char *flag,
                                                  lm_error *err);

/* Reads a model folder's file, and refuses by name whatever would make transformers compute another function. */
LM_CHECKED lm_status lm_model_config_load(lm_model_config *config, const char *path, lm_error *err);

/* Reads a --model_config, and also refuses every key that is not known to be harmless. `resumed` is the config of the
 * checkpoint that the run resumes from, or NULL. */
LM_CHECKED lm_status lm_model_config_load_strictly(lm_model_config *config, const char *path,
                                                   const lm_model_config *resumed, lm_error *err);

/* Adds the end ids of a generation_config.json, and the special ids that the config lacks. */
LM_CHECKED lm_status lm_model_config_add_generation(lm_model_config *config, const char *path, lm_error *err);

/* Fills in the sizes that are LM_UNSET, and refuses those that do not fit together. */
LM_CHECKED lm_status lm_model_config_derive(lm_model_config *config, lm_error *err);

/* Refuses layers that cannot be laid out in this model. The message starts with a field of lm_linear_config. */
LM_CHECKED lm_status lm_model_config_check_layers(const lm_model_config *config, lm_error *err);

/* In the spellings of both transformers 4 and 5. `dtype` names the type of the weights beside it. */
LM_CHECKED lm_status lm_model_config_save(const lm_model_config *config, const char *path, const char *dtype,
                                          lm_error *err);

/* The keys that decide the model's function and its random weights, without the layers and the dropout, which are
 * lm-train's options. Run records store this, so a new key must be absent from it for the models that load today. */
json_t *lm_model_config_identity(const lm_model_config *config);

/* Whether lm_model_config_save wrote the file, and no value has been changed since. */
bool lm_model_config_is_ours(const char *path);

/* The first key under which two configs give different functions, or NULL. The layers are not compared. */
const char *lm_model_config_difference(const lm_model_config *a, const lm_model_config *b);

/* Takes the special ids from the tokenizer, if there is one, and drops those outside the vocabulary. */
void lm_model_config_use_tokenizer(lm_model_config *config, const lm_tokenizer_files *tokenizer);
