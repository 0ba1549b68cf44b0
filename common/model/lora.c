/* Layers whose factors are applied to the rows, unmerged: inner = drop(x) A^T, and y = x W^T + scale inner B^T.
 * LoRA's and GoLore's have W, and low-rank layers do not. Each projection of a group has its own dropout mask. */
#include "common/model/projection_forms.h"

void lm_lora_plan(lm_projection_scratch *scratch, lm_plan *plan, const lm_model *model, int64_t capacity) {
    const lm_projection_group *groups = model->parameters.blocks[0].groups;
    int64_t inner = 0, inputs = 0;
    if (!model->gradients) return;
    for (const lm_projection_group *group = groups; group < groups + LM_GROUPS; group++) {
        inner = lm_max(inner, group->inner);
        inputs = lm_max(inputs, (group->end - group->first) * lm_aligned(group->inputs));
    }
    lm_plan_add(plan, &scratch->d_inner, LM_MEMORY_ACTIVATIONS, model->dtype, capacity, inner);
    if (model->config.linear.dropout > 0)
        lm_plan_add(plan, &scratch->dropped, LM_MEMORY_ACTIVATIONS, model->dtype, capacity, inputs);
}

static lm_tensor outputs_of(lm_tensor y, const lm_linear *p) {
    return lm_cols(y, p->first_output, p->b.region.rows);
}

static lm_tensor inner_of(lm_tensor inner, const lm_linear *p) {
    return lm_cols(inner, p->first_inner, p->a.region.rows);
}

/* The A factors that one matmul serves: the whole group's, unless each has a mask of its own or they lie apart. */
typedef struct {
    const lm_linear *first;
    lm_param_slice a;
    lm_dropout dropout;
    lm_tensor x; /* the group's input, or this span's own scratch for dropout(x) */
} a_span;

typedef struct {
    a_span list[LM_MOST_DROPOUT_JOBS];
    int count;
    bool drops;
} a_spans;

static a_spans spans_of(const lm_projection_call *call) {
    const lm_projection_group *group = lm_group_of(call);
    lm_tensor x = call->x, dropped = call->scratch->dropped;
    a_spans spans = {.drops = call->model->config.linear.dropout > 0 && call->places.data};
    if (group->joined_a && !spans.drops) {
        spans.list[spans.count++] = (a_span){group->first, group->first->a, .x = x};
        spans.list[0].a.region.rows = group->inner;
        return spans;
    }
    for (const lm_linear *p = group->first; p < group->end; p++) {
        lm_dropout dropout = lm_site_dropout(call->model, call->model->config.linear.dropout, p->name, call->places);
        lm_tensor own =
            spans.drops ? lm_cols(lm_rows(dropped, 0, x.rows), spans.count * lm_aligned(x.cols), x.cols) : x;
        assert(spans.count < LM_MOST_DROPOUT_JOBS);
        spans.list[spans.count++] = (a_span){p, p->a, dropout, own};
    }
    return spans;
}

static lm_tensor inner_of_span(lm_tensor inner, const a_span *span) {
    return lm_cols(inner, span->first->first_inner, span->a.region.rows);
}

static void drop_inputs(const a_spans *spans, const lm_projection_call *call) {
    lm_dropout_job jobs[LM_MOST_DROPOUT_JOBS];
    if (!spans->drops) return;
    for (int i = 0; i < spans->count; i++)
        jobs[i] = (lm_dropout_job){spans->list[i].x, call->x, spans->list[i].dropout};
    call->model->device->multi_dropout(call->model->device, jobs, spans->count);
}

static void scale_block(const lm_projection_call *call) {
    lm_formula_list formulas = {.device = call->model->device};
    lm_factor_scale_prepare(&formulas, call);
    lm_formula_list_run(&formulas);
}

void lm_lora_forward(lm_tensor y, const lm_projection_call *call) {
    const lm_model *model = call->model;
    const lm_projection_group *group = lm_group_of(call);
    bool has_weight = lm_layers_have_weight(&model->config.linear);
    a_spans spans = spans_of(call);
    lm_matmul_list matmuls = {.count = 0};
    if (call->group == 0) scale_block(call);
    if (has_weight) lm_linear_forward(model, y, group->weight, call->x);
    drop_inputs(&spans, call);
    for (const a_span *span = spans.list; span < spans.list + spans.count; span++)
        lm_list_matmul(&matmuls, inner_of_span(call->inner, span), span->x, lm_weight(model, span->a),
                       (lm_product){.transpose_b = true, .alpha = 1});
    lm_run_matmuls(&matmuls, model);
    for (const lm_linear *p = group->first; p < group->end; p++) {
        lm_scaled_b b = lm_scaled_b_of(call, p);
        lm_list_matmul(&matmuls, outputs_of(y, p), inner_of(call->inner, p), b.matrix,
                       (lm_product){.transpose_b = true, .alpha = b.factor, .beta = has_weight});
    }
    lm_run_matmuls(&matmuls, model);
}

/* d_x gets d_inner A for each span. Under dropout that goes through the span's scratch, and then through its mask. */
static void input_backward(lm_tensor d_x, bool adds, lm_tensor d_inner, const a_spans *spans, const lm_model *model) {
    lm_matmul_list matmuls = {.count = 0};
    lm_dropout_job jobs[LM_MOST_DROPOUT_JOBS];
    for (int i = 0; i < spans->count; i++, adds = true) {
        const a_span *span = &spans->list[i];
        lm_tensor left = inner_of_span(d_inner, span), a = lm_weight(model, span->a);
        if (spans->drops) {
            lm_list_matmul(&matmuls, span->x, left, a, (lm_product){.alpha = 1});
            jobs[i] = (lm_dropout_job){d_x, span->x, span->dropout, adds};
        } else {
            model->device->matmul(model->device, d_x, left, a, (lm_product){.alpha = 1, .beta = adds});
        }
    }
    lm_run_matmuls(&matmuls, model);
    if (spans->drops) model->device->multi_dropout(model->device, jobs, spans->count);
}

void lm_lora_backward(lm_tensor d_x, lm_tensor d_y, const lm_projection_call *call) {
    const lm_model *model = call->model;
    const lm_projection_group *group = lm_group_of(call);
    lm_tensor d_inner = lm_rows(call->scratch->d_inner, 0, d_y.rows);
    bool has_weight = lm_layers_have_weight(&model->config.linear);
    a_spans spans = spans_of(call);
    lm_matmul_list matmuls = {.count = 0};
    if (call->group == LM_GROUPS - 1) scale_block(call);
    if (has_weight && lm_part_needs_gradient(model, group->first, LM_PART_WEIGHT))
        lm_linear_backward(model, d_x, group->weight, d_y, call->x, call->adds);
    else if (has_weight)
        model->device->matmul(model->device, d_x, d_y, lm_weight(model, group->weight), (lm_product){.alpha = 1});
    for (const lm_linear *p = group->first; p < group->end; p++) {
        lm_scaled_b b = lm_scaled_b_of(call, p);
        lm_list_matmul(&matmuls, inner_of(d_inner, p), outputs_of(d_y, p), b.matrix, (lm_product){.alpha = b.factor});
        lm_scaled_b_backward(&matmuls, call, p, outputs_of(d_y, p), inner_of(call->inner, p),
                             (lm_product){.transpose_a = true});
    }
    lm_run_matmuls(&matmuls, model);
    for (const a_span *span = spans.list; span < spans.list + spans.count; span++)
        if (lm_part_needs_gradient(model, span->first, LM_PART_A))
            lm_list_matmul(&matmuls, lm_gradient(model, span->a), inner_of_span(d_inner, span), span->x,
                           (lm_product){.transpose_a = true, .alpha = 1, .beta = call->adds});
    if (matmuls.count > 0) drop_inputs(&spans, call);
    lm_run_matmuls(&matmuls, model);
    input_backward(d_x, has_weight, d_inner, &spans, model);
    if (call->group == 0) lm_factor_scale_backward(call);
}
