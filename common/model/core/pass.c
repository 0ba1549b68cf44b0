#include "common/model/core/pass.h"

#include <stdio.h>

#include "kernels/random.h"

static bool is_kept(const lm_planner *planner, lm_lifetime lifetime) {
    if (lifetime == LM_COSTLY) return planner->recompute != LM_RECOMPUTE_BLOCKS;
    if (lifetime == LM_CHEAP) return planner->recompute == LM_RECOMPUTE_NOTHING;
    return lifetime == LM_KEPT;
}

static void plan_tensor(const lm_planner *planner, lm_tensor *tensor, lm_lifetime lifetime, lm_dtype dtype,
                        int64_t rows, int64_t cols) {
    if (lifetime == LM_BACKWARD && !planner->trains) return;
    if (planner->arena)
        lm_arena_add(planner->plan, planner->arena, tensor, dtype, rows, cols);
    else if (is_kept(planner, lifetime))
        lm_plan_add(planner->plan, tensor, LM_MEMORY_ACTIVATIONS, dtype, rows, cols);
    else
        lm_plan_add_transient(planner->plan, tensor, LM_MEMORY_ACTIVATIONS, dtype, rows, cols);
}

void lm_plan_activation(const lm_planner *planner, lm_tensor *tensor, lm_lifetime lifetime, int64_t width) {
    plan_tensor(planner, tensor, lifetime, planner->dtype, planner->capacity, width);
}

void lm_plan_fp32_activation(const lm_planner *planner, lm_tensor *tensor, lm_lifetime lifetime, int64_t rows,
                             int64_t cols) {
    plan_tensor(planner, tensor, lifetime, LM_F32, rows, cols);
}

void lm_vector_backward(const lm_pass *pass, const lm_vector_gradient *gradients, int count) {
    lm_formula_list additions = {.device = pass->device};
    lm_summary_job jobs[LM_MAX_VECTOR_GRADIENTS];
    int64_t used = 0;
    assert(count <= LM_MAX_VECTOR_GRADIENTS);
    for (int i = 0; i < count; i++) {
        lm_tensor gradient = lm_gradient(gradients[i].vector), sums = lm_cols(pass->token_sums, used, gradient.cols);
        jobs[i] = (lm_summary_job){pass->accumulates ? sums : gradient, gradients[i].terms, LM_SUM};
        if (pass->accumulates) LM_LIST_FORMULA(&additions, "gradient = gradient + sums", gradient, sums);
        used += gradient.cols;
    }
    pass->device->multi_summarize(pass->device, jobs, count);
    lm_formula_list_run(&additions);
}

lm_dropout lm_pass_dropout(const lm_pass *pass, double probability, const char *module, const char *site) {
    if (probability == 0 || !pass->batch.token_index.data) return (lm_dropout){0};
    lm_tensor_name name;
    snprintf(name.text, sizeof name.text, "%s%s", module, site);
    return (lm_dropout){(float)probability, lm_named_key(pass->seed, LM_RANDOM_DROPOUT, name.text),
                        pass->batch.token_index};
}

lm_tensor lm_apply_dropout(const lm_pass *pass, lm_tensor y, lm_tensor x, lm_dropout dropout) {
    if (dropout.rate == 0) return x;
    pass->device->dropout(pass->device, y, x, &dropout, false);
    return y;
}

void lm_list_matmul(lm_matmul_list *list, lm_tensor c, lm_tensor a, lm_tensor b, lm_product product) {
    assert(list->count < LM_MAX_LISTED_MATMULS);
    list->jobs[list->count++] = (lm_matmul_job){c, a, b, product};
}

void lm_matmul_list_run(lm_matmul_list *list) {
    if (list->count > 0) list->device->batched_matmul(list->device, list->jobs, list->count);
    list->count = 0;
}
