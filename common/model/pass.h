/* The forward and backward pass over a ragged micro-batch, and the activations between them. */
#pragma once

#include "common/model/device_batch.h"
#include "common/model/kv_cache.h"
#include "common/model/projections.h"

/* A norm's input (the residual stream at that point) and its results. */
typedef struct {
    lm_tensor stream, normed, inv_rms;
} lm_norm_activations;

typedef struct {
    lm_norm_activations attention_norm, mlp_norm;
    lm_tensor qkv, attended, log_sum_exp, gate_up, gated;
    lm_tensor inner[LM_GROUPS]; /* x A^T, where the factors are applied one after the other */
} lm_block_activations;

/* What backward computes again instead of keeping it. It comes out the same, bit for bit. */
typedef enum {
    LM_RECOMPUTE_NOTHING,
    LM_RECOMPUTE_CHEAP,  /* the results of norms and of SwiGLU */
    LM_RECOMPUTE_BLOCKS, /* all of a block, from its input */
} lm_recomputing;

/* Told of each unit in every pass, also of an empty batch. Between two units' backward passes, the plan's transient
 * room is free. Zeroed, nobody listens. */
typedef struct {
    void *context;
    void (*before_forward)(void *context, int unit);
    void (*before_backward)(void *context, int unit);
    void (*after_backward)(void *context, int unit);
} lm_pass_listener;

/* Zeroed means empty. Tensors have a row for each of `capacity` positions, of which batch.count are in use. */
typedef struct {
    lm_model *model;
    lm_recomputing recomputing;
    lm_pass_listener listener;
    bool starts_gradients; /* training writes them, in place of adding to them; see lm_pass_needs_zeros */
    lm_device_batch batch;
    lm_tensor cos_sin;
    const lm_kv_cache *cache; /* NULL, unless this batch continues one */

    lm_block_activations *blocks; /* one for each layer if the model trains, else one for all */
    lm_norm_activations final_norm;
    lm_tensor branch; /* a sub-layer's output, on its way into the stream; in backward, the gradient of a `normed` */
    lm_tensor logits; /* one chunk of rows */
    lm_tensor losses;
    lm_tensor sums;       /* fp64: in one tensor, so that one wait brings them all */
    double *host_sums;    /* and one more, for the FLOPs */
    lm_sum_job *sum_jobs; /* room for one a parameter */
    double flops;
    lm_projection_scratch projection_scratch;

    lm_tensor d_stream, d_qkv, d_attended, d_gate_up, d_gated, attention_scratch;
} lm_pass;

void lm_pass_plan(lm_pass *pass, lm_plan *plan, lm_model *model, int64_t capacity, int64_t max_length,
                  lm_recomputing recomputing);
/* Once, after the plan is committed. */
void lm_pass_prepare(lm_pass *pass);
void lm_pass_free(lm_pass *pass);

/* Gives the final hidden states [count, hidden_size], without dropout. The batch is not empty. */
lm_tensor lm_pass_forward(lm_pass *pass, const lm_batch *batch);

/* Gives logits[vocab_size], on the host, for what follows a batch of one sequence, without dropout. With a cache, the
 * batch continues its sequence and joins it. An empty batch gives nothing. */
void lm_pass_predict(lm_pass *pass, float *logits, const lm_batch *batch, lm_kv_cache *cache);

/* Adds the batch's summed loss to the totals. */
void lm_pass_score(lm_pass *pass, const lm_batch *batch);

/* The same with dropout, and adds the gradient of loss_scale * that sum to the model's. */
void lm_pass_train(lm_pass *pass, const lm_batch *batch, float loss_scale);

/* While the listener is told of a pass that starts the gradients: whether it must zero the unit's. */
bool lm_pass_needs_zeros(const lm_pass *pass, int unit);
