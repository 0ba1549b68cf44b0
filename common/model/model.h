/* A LLaMA's weights and gradients on a device. */
#pragma once

#include "common/model/source.h"
#include "common/runtime/plan.h"

/* Zeroed means empty. */
typedef struct {
    lm_model_config config;
    lm_parameters parameters;
    lm_device *device;
    lm_dtype dtype;     /* the compute type */
    lm_tensor *weights; /* [unit_count], flat, in the compute type */
    lm_tensor
        *masters; /* likewise in fp32, which `weights` are rounded from; NULL in fp32, or if dense and not trained */
    lm_tensor *gradients; /* likewise in fp32, up to gradient_elements; NULL unless it trains */
    lm_tensor *supports;  /* [projection_count], int32: the places of the sparse values; NULL unless it is SLTrain's */
    uint64_t seed;        /* of dropout, and of the parts that a source lacks */
    bool dense_gradients; /* GoLore's layers: this update needs the gradient of W, in place of the trained factor's */
} lm_model;

void lm_model_plan(lm_model *model, lm_plan *plan, lm_device *device, const lm_model_config *config, lm_dtype dtype,
                   bool trains);
void lm_model_free(lm_model *model);

/* Each value depends only on the seed, its parameter's name and its position. */
void lm_model_randomize(lm_model *model, uint64_t seed);
/* Takes the source's tensors as they are if it has the model's layers, or low-rank factors that LoRA's can hold beside
 * W = 0. Otherwise W takes the source's merged matrix and the factors start with B = 0; layers without W refuse. */
LM_CHECKED lm_status lm_model_load(lm_model *model, lm_model_source *source, lm_error *err);
/* Whether loading it sums factors into W. */
bool lm_model_merges_source(const lm_model *model, const lm_model_source *source);
/* Adds to a unit's file of weights the supports of its sparse matrices, if it has any. */
LM_CHECKED lm_status lm_model_save_supports(const lm_model *model, lm_h5 *file, int unit, lm_error *err);

/* Whether backward adds to the parameter's gradient in this update. */
bool lm_model_needs_gradient(const lm_model *model, const lm_parameter *parameter);
/* The part of a unit's gradients that this update zeroes, exchanges and counts in the norm. */
lm_tensor lm_unit_gradients(const lm_model *model, int unit);
void lm_model_zero_gradients(lm_model *model);

static inline lm_tensor lm_weight(const lm_model *model, lm_place place) {
    return lm_view(model->weights[place.unit], place.region);
}

/* What the optimizer updates and a checkpoint holds. */
static inline lm_tensor lm_master(const lm_model *model, lm_place place) {
    return lm_view((model->masters ? model->masters : model->weights)[place.unit], place.region);
}

static inline lm_tensor lm_gradient(const lm_model *model, lm_place place) {
    return lm_view(model->gradients[place.unit], place.region);
}

/* Makes the weight that the passes read equal to its master again. */
void lm_model_round(const lm_model *model, const lm_parameter *parameter);

/* y = x W^T, for a dense matrix. */
void lm_linear_forward(const lm_model *model, lm_tensor y, lm_place matrix, lm_tensor x);
/* Sets d_x, and adds to the matrix's gradient. */
void lm_linear_backward(const lm_model *model, lm_tensor d_x, lm_place matrix, lm_tensor d_y, lm_tensor x);
