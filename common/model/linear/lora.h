/* LoRA's code for the term scale B A, which the other forms with that term use too. */
#pragma once

#include "common/model/linear/linear.h"

extern const lm_linear_form lm_form_lora;

/* A form that uses the scale's functions starts its scratch with this. */
typedef struct {
    /* Under a trained scale, these hold tanh(z) B, and in fp32 the gradients of that and of tanh(z). */
    lm_tensor scaled_b[LM_MAX_BLOCK_LAYERS], d_scaled_b[LM_MAX_BLOCK_LAYERS], d_scales;
    lm_tensor dropped; /* [capacity, a group's inputs once for each layer] */
} lm_lora_scratch;

/* This declares A, B and a trained scale. `a` and `b` are how they start under LM_FACTORS_USUAL. */
void lm_lora_declare_factors(lm_part parts[LM_PARTS], const lm_linear *layer, lm_init a, lm_init b);

/* These are y = x W^T + scale dropout(x) A^T B^T, with or without W. The factors stay unmerged. */
void lm_lora_plan(const lm_linear_block *block, const lm_planner *planner);
void lm_lora_begin_block(const lm_linear_block *block, const lm_pass *pass);
void lm_lora_forward(lm_tensor y, const lm_linear_call *call);
void lm_lora_backward(lm_tensor d_x, lm_tensor d_y, const lm_linear_call *call);
/* This merges LoRA's factors: dense += scale B A. */
void lm_lora_merge(float *dense, const lm_stored_linear *stored);

/* These are the members of a form that runs as LoRA does. Its `declare` sets both of the layer's widths to the rank. */
#define LM_LORA_PASSES                                                                                                 \
    .has_rank = true, .has_dropout = true, .temporaries = 1, .group_forward = lm_lora_forward,                         \
    .group_backward = lm_lora_backward, .merge = lm_lora_merge, .scratch_bytes = sizeof(lm_lora_scratch),              \
    .plan = lm_lora_plan, .begin_block = lm_lora_begin_block, .end_block_backward = lm_lora_scale_backward

/* The scale is a constant, or tanh of a trained z. A trained scale is multiplied into B on the device, for a whole
 * block at once, so that the host never reads it. The scale times B is `factor` times `matrix`. */
typedef struct {
    lm_tensor matrix;
    float factor;
} lm_scaled_b;

void lm_lora_scale_plan(const lm_linear_block *block, const lm_planner *planner);
/* This lists the work that must be done before a pass uses lm_lora_scaled_b. */
void lm_lora_scale_prepare(lm_formula_list *formulas, const lm_linear_block *block);
lm_scaled_b lm_lora_scaled_b(const lm_linear_block *block, const lm_linear *layer);
/* If B needs a gradient, this lists `gradient`, the matmul that gives that of scale B, and supplies its result. */
void lm_lora_scaled_b_backward(lm_matmul_list *list, const lm_linear_block *block, const lm_linear *layer,
                               const lm_pass *pass, lm_matmul_job gradient);
/* After those matmuls have run for a whole block, this gives B and z their gradients. */
void lm_lora_scale_backward(const lm_linear_block *block, const lm_pass *pass);
