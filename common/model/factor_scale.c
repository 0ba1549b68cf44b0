/* The scale of a layer's B A, and the gradients of B and of a trained scale. */
#include "common/model/projection_forms.h"

static const lm_linear *first_of(const lm_block_places *block) {
    return block->groups[0].first;
}

static const lm_linear *end_of(const lm_block_places *block) {
    return block->groups[LM_GROUPS - 1].end;
}

static bool is_trained(const lm_block_places *block) {
    return first_of(block)->parts[LM_PART_SCALING];
}

void lm_factor_scale_plan(lm_projection_scratch *scratch, lm_plan *plan, const lm_model *model) {
    const lm_block_places *block = model->parameters.blocks;
    if (!is_trained(block)) return;
    for (const lm_linear *p = first_of(block); p < end_of(block); p++) {
        int64_t i = lm_index_in_block(block, p), rows = p->b.region.rows, cols = p->b.region.cols;
        lm_plan_add(plan, &scratch->scaled_b[i], LM_MEMORY_ACTIVATIONS, model->dtype, rows, cols);
        if (model->gradients) lm_plan_add(plan, &scratch->d_scaled_b[i], LM_MEMORY_ACTIVATIONS, LM_F32, rows, cols);
    }
    if (model->gradients) lm_plan_add(plan, &scratch->d_scales, LM_MEMORY_ACTIVATIONS, LM_F32, LM_BLOCK_PROJECTIONS, 1);
}

void lm_factor_scale_prepare(lm_formula_list *formulas, const lm_projection_call *call) {
    if (!is_trained(call->block)) return;
    for (const lm_linear *p = first_of(call->block); p < end_of(call->block); p++) {
        lm_tensor b = lm_weight(call->model, p->b), z = lm_weight(call->model, p->parts[LM_PART_SCALING]->slice);
        lm_tensor scaled = lm_scaled_b_of(call, p).matrix;
        LM_LIST_FORMULA(formulas, "scaled = tanh(z) * b", scaled, z, b);
    }
}

lm_scaled_b lm_scaled_b_of(const lm_projection_call *call, const lm_linear *p) {
    if (is_trained(call->block)) return (lm_scaled_b){call->scratch->scaled_b[lm_index_in_block(call->block, p)], 1};
    return (lm_scaled_b){lm_weight(call->model, p->b), (float)call->model->config.linear.scale};
}

void lm_scaled_b_backward(lm_matmul_list *list, const lm_projection_call *call, const lm_linear *p, lm_tensor left,
                          lm_tensor right, lm_product product) {
    if (!lm_part_needs_gradient(call->model, p, LM_PART_B)) return;
    bool trained = is_trained(call->block);
    product.alpha = lm_scaled_b_of(call, p).factor;
    product.beta = call->adds && !trained ? 1 : 0;
    lm_tensor g =
        trained ? call->scratch->d_scaled_b[lm_index_in_block(call->block, p)] : lm_gradient(call->model, p->b);
    lm_list_matmul(list, g, left, right, product);
}

/* With G the gradient of tanh(z) B, that of B is tanh(z) G, and that of z is (1 - tanh(z)^2) sum(G * B). */
void lm_factor_scale_backward(const lm_projection_call *call) {
    const lm_model *model = call->model;
    if (!is_trained(call->block)) return;
    lm_formula_list of_b = {.device = model->device}, of_z = {.device = model->device};
    lm_summary_job sums[LM_BLOCK_PROJECTIONS];
    int count = 0;
    double adds = call->adds;
    for (const lm_linear *p = first_of(call->block); p < end_of(call->block); p++) {
        if (!lm_part_needs_gradient(model, p, LM_PART_B)) continue;
        lm_param_slice scaling = p->parts[LM_PART_SCALING]->slice;
        lm_tensor b = lm_weight(model, p->b), d_b = lm_gradient(model, p->b);
        lm_tensor z = lm_weight(model, scaling), d_z = lm_gradient(model, scaling);
        lm_tensor g = call->scratch->d_scaled_b[lm_index_in_block(call->block, p)];
        lm_tensor d_scale = lm_rows(call->scratch->d_scales, count, 1);
        LM_LIST_FORMULA(&of_b, "terms = g * b;  d_b = (adds ? d_b : 0) + tanh(z) * g;  g = terms", g, b, d_b, z, adds);
        sums[count++] = (lm_summary_job){d_scale, g, LM_SUM};
        LM_LIST_FORMULA(&of_z, "scale = tanh(z);  d_z = (adds ? d_z : 0) + (1 - scale * scale) * d_scale", z, d_z,
                        d_scale, adds);
    }
    lm_formula_list_run(&of_b);
    model->device->multi_summarize(model->device, sums, count);
    lm_formula_list_run(&of_z);
}
