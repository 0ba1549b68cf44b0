#include "common/model/projections.h"

#include "common/model/projection_forms.h"
#include "kernels/random.h"

lm_dropout lm_site_dropout(const lm_model *model, double rate, const char *name, lm_tensor places) {
    if (rate == 0 || !places.data) return (lm_dropout){0};
    return (lm_dropout){(float)rate, lm_named_key(model->seed, LM_RANDOM_DROPOUT, name), places};
}

void lm_projection_scratch_plan(lm_projection_scratch *scratch, lm_plan *plan, const lm_model *model,
                                int64_t capacity) {
    const lm_projection_group *groups = model->parameters.blocks[0].groups;
    const lm_memory_category category = LM_MEMORY_ACTIVATIONS;
    int64_t basis_rank = 0, biases = 0;
    for (const lm_projection_group *group = groups; group < groups + LM_GROUPS; group++)
        for (const lm_linear *p = group->first; p < group->end; p++) {
            const lm_gradient_bases *bases = model->bases ? &model->bases[p->index] : NULL;
            if (p->bias) biases = lm_max(biases, group->outputs);
            if (bases) basis_rank = lm_max(basis_rank, lm_max(bases->left.cols, bases->right.rows));
        }
    if (biases > 0 && model->gradients) lm_plan_add(plan, &scratch->column_sums, category, LM_F32, 1, biases);
    if (basis_rank > 0) {
        lm_plan_add(plan, &scratch->projected_d_y, category, model->dtype, capacity, basis_rank);
        lm_plan_add(plan, &scratch->projected_x, category, model->dtype, capacity, basis_rank);
    }
    lm_factor_scale_plan(scratch, plan, model);
    if (lm_factors_meet_rows(&model->config.linear)) lm_lora_plan(scratch, plan, model, capacity);
    if (model->config.linear.form == LM_LAYERS_SLTRAIN) lm_sltrain_plan(scratch, plan, model);
}

/* Early projection: with G = d_y^T x, P^T G Q^T is (d_y P)^T (x Q^T). */
static void add_projected_gradient(const lm_projection_call *call, const lm_linear *p, lm_tensor d_y) {
    const lm_model *model = call->model;
    const lm_gradient_bases *bases = &model->bases[p->index];
    lm_device *device = model->device;
    lm_tensor left = lm_cols(d_y, p->first_output, p->outputs), right = lm_cols(call->x, 0, p->inputs);
    if (bases->left.data) {
        lm_tensor projected = lm_cols(lm_rows(call->scratch->projected_d_y, 0, d_y.rows), 0, bases->left.cols);
        device->matmul(device, projected, left, bases->left, (lm_product){.alpha = 1});
        left = projected;
    }
    if (bases->right.data) {
        lm_tensor projected = lm_cols(lm_rows(call->scratch->projected_x, 0, d_y.rows), 0, bases->right.rows);
        device->matmul(device, projected, right, bases->right, (lm_product){.transpose_b = true, .alpha = 1});
        right = projected;
    }
    device->matmul(device, lm_gradient(model, lm_gradient_place(model, p->parts[LM_PART_WEIGHT])), left, right,
                   (lm_product){.transpose_a = true, .alpha = 1, .beta = call->adds});
}

static void dense_backward(lm_tensor d_x, lm_tensor d_y, const lm_projection_call *call) {
    const lm_model *model = call->model;
    const lm_projection_group *group = lm_group_of(call);
    if (!lm_model_bases(model, group->first->parts[LM_PART_WEIGHT])) {
        lm_linear_backward(model, d_x, group->weight, d_y, call->x, call->adds);
        return;
    }
    model->device->matmul(model->device, d_x, d_y, lm_weight(model, group->weight), (lm_product){.alpha = 1});
    for (const lm_linear *p = group->first; p < group->end; p++)
        add_projected_gradient(call, p, d_y);
}

static void add_biases(lm_tensor group_y, const lm_projection_call *call) {
    lm_formula_list formulas = {.device = call->model->device};
    for (const lm_linear *p = lm_group_of(call)->first; p < lm_group_of(call)->end; p++) {
        lm_tensor y = lm_cols(group_y, p->first_output, p->outputs), bias = lm_weight(call->model, p->bias->slice);
        LM_LIST_FORMULA(&formulas, "y = y + bias", y, bias);
    }
    lm_formula_list_run(&formulas);
}

static void biases_backward(lm_tensor d_y, const lm_projection_call *call) {
    lm_device *device = call->model->device;
    lm_formula_list formulas = {.device = device};
    lm_summary_job jobs[LM_BLOCK_PROJECTIONS];
    int count = 0;
    for (const lm_linear *p = lm_group_of(call)->first; p < lm_group_of(call)->end; p++) {
        lm_tensor sums = lm_cols(call->scratch->column_sums, p->first_output, p->outputs);
        lm_tensor d_bias = lm_gradient(call->model, p->bias->slice);
        jobs[count++] = (lm_summary_job){call->adds ? sums : d_bias, lm_cols(d_y, p->first_output, p->outputs), LM_SUM};
        if (call->adds) LM_LIST_FORMULA(&formulas, "d_bias = d_bias + sums", d_bias, sums);
    }
    device->multi_summarize(device, jobs, count);
    lm_formula_list_run(&formulas);
}

void lm_projections_forward(lm_tensor y, lm_projection_call call) {
    switch (call.model->config.linear.form) {
    case LM_LAYERS_DENSE: lm_linear_forward(call.model, y, lm_group_of(&call)->weight, call.x); break;
    case LM_LAYERS_SLTRAIN: lm_sltrain_forward(y, &call); break;
    default: lm_lora_forward(y, &call); break;
    }
    if (lm_group_of(&call)->first->bias) add_biases(y, &call);
}

void lm_projections_backward(lm_tensor d_x, lm_tensor d_y, lm_projection_call call) {
    if (lm_group_of(&call)->first->bias) biases_backward(d_y, &call);
    switch (call.model->config.linear.form) {
    case LM_LAYERS_DENSE: dense_backward(d_x, d_y, &call); break;
    case LM_LAYERS_SLTRAIN: lm_sltrain_backward(d_x, d_y, &call); break;
    default: lm_lora_backward(d_x, d_y, &call); break;
    }
}
