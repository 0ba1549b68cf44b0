/* The self-attention of a block: y = o_proj(causal_attention(rope(qk_norm(q)), rope(qk_norm(k)), v)), with grouped
 * query heads. QK-norm is optional, and so is RoPE in each layer. */
#pragma once

#include "common/model/config/config.h"

typedef struct {
    const lm_model_config *config;
    int64_t layer;
    char name[48];
    const lm_linear_group *qkv_proj, *o_proj;
    const lm_parameter *q_norm, *k_norm; /* These are NULL without QK-norm. */

    lm_tensor qkv, d_qkv;           /* [capacity, (heads + 2 * kv_heads) * head_dim]: q and k after RoPE, then v */
    lm_tensor attended, d_attended; /* [capacity, heads * head_dim] */
    lm_tensor log_sum_exp, scratch; /* [capacity, heads], fp32: flash attention's backward pass uses both. */
    lm_tensor raw_qk, qk_inv_rms;   /* QK-norm saves these for backward. */
} lm_attention;

void lm_attention_declare(lm_attention *attention, lm_parameters *parameters, lm_linear_block *linears,
                          const lm_model_config *config, int64_t layer);
void lm_attention_plan(lm_attention *attention, const lm_planner *planner);

/* x and y are [tokens, hidden_size]. */
void lm_attention_forward(const lm_pass *pass, const lm_attention *attention, lm_tensor y, lm_tensor x);
/* d_x may be d_y. */
void lm_attention_backward(const lm_pass *pass, const lm_attention *attention, lm_tensor d_x, lm_tensor d_y,
                           lm_tensor x);
