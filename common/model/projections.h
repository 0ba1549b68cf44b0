/* Forward and backward through a group of projections, in each form of layer (common/model/config/config.h). */
#pragma once

#include "common/model/model.h"

enum { LM_BLOCK_PROJECTIONS = 7 };

/* All blocks share this. What the layers do not need is absent. */
typedef struct {
    lm_tensor d_inner, dropped;           /* a row for each position */
    lm_tensor projected_d_y, projected_x; /* a row for each position: d_y P and x Q^T */
    lm_tensor column_sums;                /* [1, .], fp32: of d_y, for a bias */

    /* Under a trained scale, these hold tanh(z) B, and in fp32 the gradients of that and of tanh(z). */
    lm_tensor scaled_b[LM_BLOCK_PROJECTIONS], d_scaled_b[LM_BLOCK_PROJECTIONS], d_scales;

    /* These hold SLTrain's W or its gradient, in fp32 and in a 16-bit compute type, and its sparse values in fp32. */
    lm_tensor formed[LM_GROUPS], formed_16_bit[LM_GROUPS], sparse_values[LM_BLOCK_PROJECTIONS];
    lm_arena formed_memory;
    bool forms_whole_blocks;
} lm_projection_scratch;

typedef struct {
    const lm_model *model;
    const lm_block_places *block;
    lm_group_kind group;
    const lm_projection_scratch *scratch;
    lm_tensor x;      /* [rows, inputs] */
    lm_tensor inner;  /* [rows, inner], if lm_factors_meet_rows: forward writes it for backward */
    lm_tensor places; /* as in lm_dropout; absent where nothing is dropped */
    bool adds;        /* backward adds to the parameters' gradients; else it does not read them */
} lm_projection_call;

/* SLTrain's factors do not: they are multiplied into a dense matrix first. */
static inline bool lm_factors_meet_rows(const lm_linear_config *layers) {
    return layers->form != LM_LAYERS_DENSE && layers->form != LM_LAYERS_SLTRAIN;
}

void lm_projection_scratch_plan(lm_projection_scratch *scratch, lm_plan *plan, const lm_model *model, int64_t capacity);

/* A block's groups are called in their order, and in backward all of them in reverse, since the first call may prepare
 * for the others and the last may finish their gradients. */
void lm_projections_forward(lm_tensor y, lm_projection_call call);
/* Sets d_x, and gives the gradients that the model needs. */
void lm_projections_backward(lm_tensor d_x, lm_tensor d_y, lm_projection_call call);

/* The dropout at one named site of the model. Its rate is 0 if `places` is absent. */
lm_dropout lm_site_dropout(const lm_model *model, double rate, const char *name, lm_tensor places);
