/* The scale of B A, and the gradients of B and of a trained scale. */
#include "common/model/linear/lora.h"

static bool is_trained(const lm_linear_block *block) {
    return block->all->config.train_scaling;
}

static bool scaled_b_needs_gradient(const lm_linear *layer) {
    const lm_parameter *z = layer->parts[LM_PART_SCALING];
    return layer->parts[LM_PART_B]->requires_grad || (z && z->requires_grad);
}

void lm_lora_scale_plan(const lm_linear_block *block, const lm_planner *planner) {
    lm_lora_scratch *scratch = block->all->scratch;
    if (!is_trained(block)) return;
    for (const lm_linear *layer = block->first; layer < block->end; layer++) {
        const lm_linear *like = lm_like_in_any_block(block, layer);
        if (!like) continue;
        int64_t i = layer - block->first;
        lm_region b = like->parts[LM_PART_B]->padded;
        lm_plan_add(planner->plan, &scratch->scaled_b[i], LM_MEMORY_ACTIVATIONS, planner->dtype, b.rows, b.cols);
        if (planner->trains) lm_plan_fp32_activation(planner, &scratch->d_scaled_b[i], LM_KEPT, b.rows, b.cols);
    }
    if (planner->trains) lm_plan_fp32_activation(planner, &scratch->d_scales, LM_KEPT, block->end - block->first, 1);
}

void lm_lora_scale_prepare(lm_formula_list *formulas, const lm_linear_block *block) {
    for (const lm_linear *layer = block->first; layer < block->end && is_trained(block); layer++) {
        if (!lm_has_form(block, layer)) continue;
        lm_tensor b = lm_padded_weight(layer->parts[LM_PART_B]), z = lm_part_weight(layer, LM_PART_SCALING);
        lm_tensor scaled = lm_lora_scaled_b(block, layer).matrix;
        LM_LIST_FORMULA(formulas, "scaled = tanh(z) * b", scaled, z, b);
    }
}

lm_scaled_b lm_lora_scaled_b(const lm_linear_block *block, const lm_linear *layer) {
    const lm_lora_scratch *scratch = block->all->scratch;
    if (is_trained(block)) return (lm_scaled_b){scratch->scaled_b[layer - block->first], 1};
    return (lm_scaled_b){lm_padded_weight(layer->parts[LM_PART_B]), (float)layer->config->scale};
}

void lm_lora_scaled_b_backward(lm_matmul_list *list, const lm_linear_block *block, const lm_linear *layer,
                               const lm_pass *pass, lm_matmul_job gradient) {
    const lm_lora_scratch *scratch = block->all->scratch;
    const lm_parameter *b = layer->parts[LM_PART_B];
    if (!scaled_b_needs_gradient(layer)) return;
    gradient.product.alpha = lm_lora_scaled_b(block, layer).factor;
    gradient.product.beta = is_trained(block) ? 0 : lm_gradient_beta(pass);
    lm_list_matmul(list, is_trained(block) ? scratch->d_scaled_b[layer - block->first] : lm_padded_gradient(b),
                   gradient.a, gradient.b, gradient.product);
}

/* With G the gradient of tanh(z) B, that of B is tanh(z) G, and that of z is (1 - tanh(z)^2) sum(G * B). */
void lm_lora_scale_backward(const lm_linear_block *block, const lm_pass *pass) {
    const lm_lora_scratch *scratch = block->all->scratch;
    if (!is_trained(block)) return;
    lm_formula_list of_b = {.device = pass->device}, of_z = {.device = pass->device};
    lm_summary_job sums[LM_MAX_BLOCK_LAYERS];
    int count = 0;
    double adds = pass->accumulates;
    for (const lm_linear *layer = block->first; layer < block->end; layer++) {
        if (!lm_has_form(block, layer) || !scaled_b_needs_gradient(layer)) continue;
        lm_tensor b = lm_padded_weight(layer->parts[LM_PART_B]), d_b = lm_padded_gradient(layer->parts[LM_PART_B]);
        lm_tensor z = lm_part_weight(layer, LM_PART_SCALING), d_z = lm_part_gradient(layer, LM_PART_SCALING);
        lm_tensor g = scratch->d_scaled_b[layer - block->first], d_scale = lm_rows(scratch->d_scales, count, 1);
        LM_LIST_FORMULA(&of_b, "terms = g * b;  d_b = (adds ? d_b : 0) + tanh(z) * g;  g = terms", g, b, d_b, z, adds);
        sums[count++] = (lm_summary_job){d_scale, g, LM_SUM};
        LM_LIST_FORMULA(&of_z, "scale = tanh(z);  d_z = (adds ? d_z : 0) + (1 - scale * scale) * d_scale", z, d_z,
                        d_scale, adds);
    }
    lm_formula_list_run(&of_b);
    pass->device->multi_summarize(pass->device, sums, count);
    lm_formula_list_run(&of_z);
}
