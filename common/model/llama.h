/* A LLaMA-style model: its modules with their parameters and activations, and its forward and backward pass.
 *
 *     lm_model_declare;  lm_model_plan_weights;  lm_model_plan_activations;  lm_plan_commit;  lm_model_prepare;
 *     lm_model_initialize or lm_model_load;  then lm_forward and lm_backward for each micro-batch.
 *
 * The model knows nothing of ranks. lm-train shards it by planning the units' buffers itself, and by its hooks. */
#pragma once

#include "common/model/attention.h"
#include "common/model/head.h"
#include "common/model/kv_cache.h"
#include "common/model/loss_and_grad_norm.h"
#include "common/model/mlp.h"
#include "common/model/norm.h"

typedef struct {
    char prefix[32]; /* The names of its parameters start with this. */
    lm_attention attention;
    lm_mlp mlp;
    lm_norm attention_norm, mlp_norm;
    lm_linear_block linears;
    /* With post_norm, these hold the residual stream before attention and before the MLP. Otherwise the norms do. */
    lm_tensor attention_input, mlp_input;
} lm_block;

/* Each hook is optional, and is called for every unit in every pass, also if the batch is empty. Between two units'
 * backward passes, the plan's transient arena is free. */
typedef struct {
    void *context;
    void (*before_forward)(void *context, int unit);
    void (*before_backward)(void *context, int unit);
    void (*after_backward)(void *context, int unit);
} lm_hooks;

/* Zeroed, it is empty. Once declared, it must not move. */
typedef struct {
    lm_model_config config;
    lm_parameters parameters;
    lm_linear_layers linears;
    lm_embedding embedding;
    lm_block *blocks;
    lm_norm final_norm;
    lm_head head;

    lm_device *device;
    lm_dtype dtype; /* This is the compute type. */
    uint64_t seed;  /* New weights and dropout's masks follow from this. */
    lm_hooks hooks;
    int lowest_backward_unit; /* Backward stops after this unit. */
    lm_recompute recompute;
    lm_pass pass;
    lm_accumulator accumulator;

    /* [capacity, hidden_size]: `branch` is a branch's output on its way into the residual stream, or its gradient. */
    lm_tensor branch, d_stream;
    lm_arena discard_arena; /* This holds every unit's `discarded`. */
    lm_arena block_arena;   /* In a model that does not train, all blocks have their activations here. */
} lm_model;

/* This lays the parameters out, with no memory behind them. Without a device, as for reading files, no width is padded.
 */
void lm_model_declare(lm_model *model, const lm_model_config *config, lm_device *device, lm_dtype dtype);
void lm_model_declare_frozen(lm_model *model, const lm_model_config *config, lm_device *device, lm_dtype dtype,
                             lm_freezer freezer);
void lm_model_free(lm_model *model);

/* This gives every unit its own weights, and its own gradients if the model trains. weight_dtype is the compute type,
 * or a 16-bit type where a device that `widens_weights` only runs forward. */
void lm_model_plan_weights(lm_model *model, lm_plan *plan, lm_dtype weight_dtype, bool trains);
/* This comes after the weights. A micro-batch has up to `capacity` tokens, in sequences of up to max_length. */
void lm_model_plan_activations(lm_model *model, lm_plan *plan, int64_t capacity, int64_t max_length,
                               lm_recompute recompute);
/* This is called once, after the plan is committed. */
void lm_model_prepare(lm_model *model);

typedef enum { LM_EVAL, LM_TRAIN } lm_mode;

/* This gives the final hidden states [tokens, hidden_size], which are absent if the batch is empty. Only LM_TRAIN has
 * dropout, and only it may be followed by lm_backward. */
lm_tensor lm_forward(lm_model *model, const lm_batch *batch, lm_mode mode);
/* This adds the batch's summed loss to the accumulator, and computes the gradient of loss_scale times that sum. With
 * `accumulates` it adds to the gradients. Otherwise it overwrites them, but see lm_backward_needs_zeros. */
void lm_backward(lm_model *model, float loss_scale, bool accumulates);
/* During a before_backward hook, this says whether the hook must zero the unit's gradients. */
bool lm_backward_needs_zeros(const lm_model *model, int unit);

/* This adds the batch's summed loss to the accumulator. */
void lm_model_score(lm_model *model, const lm_batch *batch);
/* This gives logits [vocab_size], on the host, for the token that follows a batch of one sequence. With a KV cache, the
 * batch continues the cached sequence and joins it. An empty batch gives nothing. */
void lm_model_predict(lm_model *model, float *logits, const lm_batch *batch, lm_kv_cache *cache);
