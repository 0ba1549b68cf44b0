/* The form of the linear layers, and the key of config.json that records it. */
#pragma once

#include "common/base/json.h"

typedef struct lm_model_config lm_model_config;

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

static inline bool lm_layers_have_weight(const lm_linear_config *layers) {
    return layers->form != LM_LAYERS_LOW_RANK && layers->form != LM_LAYERS_SLTRAIN;
}

static inline int64_t lm_layers_sparse_count(const lm_linear_config *layers, int64_t outputs, int64_t inputs) {
    return (int64_t)((double)(outputs * inputs) * layers->sp_ratio);
}

/* Refuses layers that cannot be laid out in this model. The message starts with a field of lm_linear_config. */
LM_CHECKED lm_status lm_model_config_check_layers(const lm_model_config *config, lm_error *err);

/* Sets config->linear from the object under LM_LAYERS_KEY, and removes the members that it has read. */
LM_CHECKED lm_status lm_layers_key_read(lm_model_config *config, json_t *object, lm_error *err);
json_t *lm_layers_key_json(const lm_linear_config *layers);
