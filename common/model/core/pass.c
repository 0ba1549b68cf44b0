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

/* This cuts `length` rows or columns of `width` elements each into strips that are about equal and start aligned, and
 * returns how many of them a strip has. */
static int64_t strip_length(const lm_parameter *p, int64_t length, int64_t width) {
    int64_t most = p->strip_elements / width / lm_aligned(1) * lm_aligned(1);
    return lm_aligned(lm_ceil_div(length, lm_ceil_div(length, most)));
}

static lm_tensor strip_memory(const lm_parameter *p, int64_t rows, int64_t cols) {
    return lm_gradient_view(p, (lm_region){0, rows, cols, lm_aligned(cols)});
}

void lm_matmul_in_strips(const lm_pass *pass, const lm_parameter *p, lm_tensor a, lm_tensor b, int64_t term) {
    lm_region whole = lm_gradient_region(p);
    int64_t rows = strip_length(p, whole.rows, lm_aligned(whole.cols));
    for (int64_t first = 0; first < whole.rows; first += rows) {
        lm_tensor strip = strip_memory(p, lm_min(rows, whole.rows - first), whole.cols);
        pass->device->matmul(pass->device, strip, lm_cols(a, first, strip.rows), lm_cols(b, 0, whole.cols),
                             (lm_product){.transpose_a = true, .alpha = 1});
        pass->strip_sink.take(pass->strip_sink.context, (lm_strip){p, strip, .first_row = first, .term = term});
    }
}

/* A token may be any row, so these strips are columns. */
void lm_embed_backward_in_strips(const lm_pass *pass, const lm_parameter *p, lm_tensor d_y, int64_t term) {
    int64_t cols = strip_length(p, p->region.cols, p->region.rows);
    for (int64_t first = 0; first < p->region.cols; first += cols) {
        lm_tensor strip = strip_memory(p, p->region.rows, lm_min(cols, p->region.cols - first));
        pass->device->fill(pass->device, strip, 0);
        pass->device->embed_backward(pass->device, strip, lm_cols(d_y, first, strip.cols), pass->batch.tokens);
        pass->strip_sink.take(pass->strip_sink.context, (lm_strip){p, strip, .first_col = first, .term = term});
    }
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
