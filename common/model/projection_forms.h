/* What projections.c shares with the files of the factored forms. */
#pragma once

#include "common/model/projections.h"

/* Matmuls of which none touches another's result. Those of one shape are one launch. */
typedef struct {
    lm_matmul_job jobs[2 * LM_BLOCK_PROJECTIONS];
    int count;
} lm_matmul_list;

static inline void lm_list_matmul(lm_matmul_list *list, lm_tensor c, lm_tensor a, lm_tensor b, lm_product product) {
    assert(list->count < 2 * LM_BLOCK_PROJECTIONS);
    list->jobs[list->count++] = (lm_matmul_job){c, a, b, product};
}

static inline void lm_run_matmuls(lm_matmul_list *list, const lm_model *model) {
    if (list->count > 0) model->device->batched_matmul(model->device, list->jobs, list->count);
    list->count = 0;
}

static inline const lm_projection_group *lm_group_of(const lm_projection_call *call) {
    return &call->block->groups[call->group];
}

static inline int64_t lm_index_in_block(const lm_block_places *block, const lm_linear *p) {
    return p - block->groups[0].first;
}

static inline bool lm_part_needs_gradient(const lm_model *model, const lm_linear *p, lm_part_kind part) {
    return lm_model_needs_gradient(model, p->parts[part]);
}

/* factor_scale.c: the scale of B A is a constant, or tanh of a trained z. A trained scale is multiplied into B on the
 * device, so that the host never reads it. That is done for a whole block at once. */

typedef struct {
    lm_tensor matrix;
    float factor;
} lm_scaled_b;

void lm_factor_scale_plan(lm_projection_scratch *scratch, lm_plan *plan, const lm_model *model);
/* This comes before a block's first use of lm_scaled_b_of, in each pass. */
void lm_factor_scale_prepare(lm_formula_list *formulas, const lm_projection_call *call);
/* The layer's scale times B is `factor` times `matrix`. */
lm_scaled_b lm_scaled_b_of(const lm_projection_call *call, const lm_linear *p);
/* Lists the matmul of `left` and `right`, which is the gradient of scale * B, if B needs a gradient. */
void lm_scaled_b_backward(lm_matmul_list *list, const lm_projection_call *call, const lm_linear *p, lm_tensor left,
                          lm_tensor right, lm_product product);
/* After all those of a block have run, this gives B and z their gradients. */
void lm_factor_scale_backward(const lm_projection_call *call);

/* lora.c: y = x W^T + scale drop(x) A^T B^T, with or without W. */
void lm_lora_plan(lm_projection_scratch *scratch, lm_plan *plan, const lm_model *model, int64_t capacity);
void lm_lora_forward(lm_tensor y, const lm_projection_call *call);
void lm_lora_backward(lm_tensor d_x, lm_tensor d_y, const lm_projection_call *call);

/* sltrain.c: y = x (scale B A + S)^T, with a sparse S. */
void lm_sltrain_plan(lm_projection_scratch *scratch, lm_plan *plan, const lm_model *model);
void lm_sltrain_forward(lm_tensor y, const lm_projection_call *call);
void lm_sltrain_backward(lm_tensor d_x, lm_tensor d_y, const lm_projection_call *call);
