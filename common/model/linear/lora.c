/* LoRA (Hu et al., 2021): y = W x + scale B A dropout(x), with W frozen. Forward saves inner = dropout(x) A^T, and each
 * layer has its own dropout mask. ReLoRA's merges during training are in train/peft/relora.c. */
#include "common/model/linear/lora.h"

#include <cblas.h>
#include <math.h>

void lm_lora_declare_factors(lm_part parts[LM_PARTS], const lm_linear *layer, lm_init a, lm_init b) {
    if (layer->config->factor_init == LM_FACTORS_XAVIER) {
        a = lm_init_normal(sqrt(2 / (double)(layer->rank + layer->inputs)));
        b = lm_init_normal(sqrt(2 / (double)(layer->outputs + layer->rank)));
    } else if (layer->config->factor_init == LM_FACTORS_ALONE) {
        a = lm_init_kaiming(layer->inputs);
        b = lm_init_kaiming(layer->rank);
    }
    parts[LM_PART_A] = (lm_part){"lora_A", a};
    parts[LM_PART_B] = (lm_part){"lora_B", b, .is_zero_beside_loaded_weight = true};
    if (layer->config->train_scaling) parts[LM_PART_SCALING] = (lm_part){"scaling", lm_init_constant(1), .cols = 1};
}

static void declare(lm_part parts[LM_PARTS], lm_linear *layer) {
    bool is_alone = layer->config->factor_init == LM_FACTORS_ALONE;
    parts[LM_PART_WEIGHT] =
        (lm_part){"weight", is_alone ? lm_init_constant(0) : lm_init_normal(layer->init_std), LM_FROZEN};
    lm_lora_declare_factors(parts, layer, lm_init_kaiming(layer->inputs), lm_init_constant(0));
    parts[LM_PART_A].backward_may_use_strips = true;
    layer->saved_width = layer->temporary_width = layer->rank;
}

void lm_lora_plan(const lm_linear_block *block, const lm_planner *planner) {
    lm_lora_scratch *scratch = block->all->scratch;
    int64_t widest = 0;
    for (const lm_linear_group *group = block->groups; group < block->groups + block->group_count; group++)
        widest = lm_max(widest, (group->end - group->first) * lm_aligned(group->inputs));
    if (block->all->config.dropout > 0 && planner->trains)
        lm_plan_activation(planner, &scratch->dropped, LM_KEPT, widest);
    lm_lora_scale_plan(block, planner);
}

void lm_lora_begin_block(const lm_linear_block *block, const lm_pass *pass) {
    lm_formula_list formulas = {.device = pass->device};
    lm_lora_scale_prepare(&formulas, block);
    lm_formula_list_run(&formulas);
}

/* A span is the A factors that one matmul serves: a whole group's, unless they have their own masks or lie apart. */
typedef struct {
    const lm_parameter *a; /* This is the first of them. */
    lm_interval cols;      /* These are its columns in `inner`. */
    lm_tensor x;           /* This is the group's input, or the span's own scratch for dropout(x). */
    lm_dropout dropout;
} a_span;

typedef struct {
    a_span list[LM_MAX_GROUP_LAYERS];
    int count;
    bool drops;
} a_spans;

static bool a_factors_are_stacked(const lm_linear_group *group) {
    for (const lm_linear *layer = group->first; layer < group->end; layer++)
        if (layer->parts[LM_PART_A]->training != group->first->parts[LM_PART_A]->training) return false;
    return true;
}

static a_spans spans_of(const lm_linear_call *call) {
    const lm_linear_group *group = call->group;
    const lm_lora_scratch *scratch = call->scratch;
    a_spans spans = {.count = 0};
    for (const lm_linear *layer = group->first; layer < group->end; layer++) {
        a_span span = {layer->parts[LM_PART_A], layer->saved_cols, call->x,
                       lm_pass_dropout(call->pass, layer->config->dropout, layer->name, "")};
        spans.drops = span.dropout.rate > 0;
        if (spans.drops)
            span.x =
                lm_cols(lm_in_use(call->pass, scratch->dropped), spans.count * lm_aligned(span.x.cols), span.x.cols);
        spans.list[spans.count++] = span;
    }
    assert(spans.count > 0);
    if (!spans.drops && a_factors_are_stacked(group)) {
        spans.list[0].cols.count = call->saved.cols;
        spans.count = 1;
    }
    return spans;
}

static lm_tensor cols_of_span(lm_tensor inner, const a_span *span) {
    return lm_cols(inner, span->cols.first, span->cols.count);
}

static void run_dropout(lm_device *device, const lm_dropout_job *jobs, int count) {
    for (int first = 0; first < count; first += LM_MOST_DROPOUT_JOBS)
        device->multi_dropout(device, jobs + first, lm_min(LM_MOST_DROPOUT_JOBS, count - first));
}

static void drop_inputs(const a_spans *spans, const lm_linear_call *call) {
    lm_dropout_job jobs[LM_MAX_GROUP_LAYERS];
    if (!spans->drops) return;
    for (int i = 0; i < spans->count; i++)
        jobs[i] = (lm_dropout_job){spans->list[i].x, call->x, spans->list[i].dropout};
    run_dropout(call->device, jobs, spans->count);
}

void lm_lora_forward(lm_tensor y, const lm_linear_call *call) {
    const lm_linear_group *group = call->group;
    const lm_parameter *w = group->first->parts[LM_PART_WEIGHT];
    lm_device *device = call->device;
    a_spans spans = spans_of(call);
    lm_matmul_list matmuls = {.device = device};
    if (w)
        device->matmul(device, y, call->x, lm_stacked_weight(w, y.cols), (lm_product){.transpose_b = true, .alpha = 1});
    drop_inputs(&spans, call);
    for (const a_span *span = spans.list; span < spans.list + spans.count; span++)
        lm_list_matmul(&matmuls, cols_of_span(call->saved, span), span->x, lm_stacked_weight(span->a, span->cols.count),
                       (lm_product){.transpose_b = true, .alpha = 1});
    lm_matmul_list_run(&matmuls);
    for (const lm_linear *layer = group->first; layer < group->end; layer++) {
        lm_scaled_b b = lm_lora_scaled_b(group->block, layer);
        lm_list_matmul(&matmuls, lm_outputs_of(y, layer), lm_saved_of(call->saved, layer), b.matrix,
                       (lm_product){.transpose_b = true, .alpha = b.factor, .beta = w ? 1 : 0});
    }
    lm_matmul_list_run(&matmuls);
}

/* d_x gets d_inner A for each span. Under dropout that goes through the span's scratch, and then through its mask. */
static void input_backward(lm_device *device, lm_tensor d_x, bool adds, lm_tensor d_inner, const a_spans *spans) {
    lm_matmul_list matmuls = {.device = device};
    lm_dropout_job jobs[LM_MAX_GROUP_LAYERS];
    for (int i = 0; i < spans->count; i++, adds = true) {
        const a_span *span = &spans->list[i];
        lm_tensor left = cols_of_span(d_inner, span), a = lm_stacked_weight(span->a, span->cols.count);
        if (spans->drops) {
            lm_list_matmul(&matmuls, span->x, left, a, (lm_product){.alpha = 1});
            jobs[i] = (lm_dropout_job){d_x, span->x, span->dropout, adds};
        } else {
            device->matmul(device, d_x, left, a, (lm_product){.alpha = 1, .beta = adds});
        }
    }
    lm_matmul_list_run(&matmuls);
    if (spans->drops) run_dropout(device, jobs, spans->count);
}

/* Only GoLore's W ever needs a gradient. */
static void weight_backward(lm_tensor d_y, const lm_linear_call *call, lm_product to_gradient) {
    const lm_parameter *w = call->group->first->parts[LM_PART_WEIGHT];
    if (w->strip_elements == 0) {
        call->device->matmul(call->device, lm_stacked_gradient(w, d_y.cols), d_y, call->x, to_gradient);
        return;
    }
    for (const lm_linear *layer = call->group->first; layer < call->group->end; layer++)
        lm_matmul_in_strips(call->pass, layer->parts[LM_PART_WEIGHT], lm_outputs_of(d_y, layer), call->x, 0);
}

/* d_A = d_inner^T dropout(x). There is one span, or one for each layer. */
static void a_factors_backward(lm_tensor d_inner, const a_spans *spans, const lm_linear_call *call,
                               lm_product to_gradient) {
    const lm_linear_group *group = call->group;
    lm_matmul_list matmuls = {.device = call->device};
    bool needs_gradient = false;
    for (const a_span *span = spans->list; span < spans->list + spans->count; span++) {
        needs_gradient |= span->a->requires_grad;
        if (span->a->requires_grad && span->a->strip_elements == 0)
            lm_list_matmul(&matmuls, lm_stacked_gradient(span->a, span->cols.count), cols_of_span(d_inner, span),
                           span->x, to_gradient);
    }
    if (needs_gradient) drop_inputs(spans, call);
    lm_matmul_list_run(&matmuls);
    for (const lm_linear *layer = group->first; layer < group->end; layer++) {
        const lm_parameter *a = layer->parts[LM_PART_A];
        lm_tensor x = spans->list[spans->count > 1 ? layer - group->first : 0].x;
        if (a->requires_grad && a->strip_elements > 0)
            lm_matmul_in_strips(call->pass, a, lm_saved_of(d_inner, layer), x, 0);
    }
}

void lm_lora_backward(lm_tensor d_x, lm_tensor d_y, const lm_linear_call *call) {
    const lm_linear_group *group = call->group;
    const lm_parameter *w = group->first->parts[LM_PART_WEIGHT];
    const lm_product to_gradient = {.transpose_a = true, .alpha = 1, .beta = call->gradient_beta};
    lm_device *device = call->device;
    lm_tensor d_inner = call->temporaries[0];
    a_spans spans = spans_of(call);
    lm_matmul_list matmuls = {.device = device};
    if (w)
        device->matmul(device, d_x, d_y, lm_stacked_weight(w, d_y.cols),
                       (lm_product){.alpha = 1, .beta = call->d_x_beta});
    if (w && w->requires_grad) weight_backward(d_y, call, to_gradient);
    for (const lm_linear *layer = group->first; layer < group->end; layer++) {
        lm_scaled_b b = lm_lora_scaled_b(group->block, layer);
        lm_tensor own_d_y = lm_outputs_of(d_y, layer), inner = lm_saved_of(call->saved, layer);
        lm_list_matmul(&matmuls, lm_saved_of(d_inner, layer), own_d_y, b.matrix, (lm_product){.alpha = b.factor});
        lm_lora_scaled_b_backward(&matmuls, group->block, layer, call->pass,
                                  (lm_matmul_job){.a = own_d_y, .b = inner, .product = {.transpose_a = true}});
    }
    lm_matmul_list_run(&matmuls);
    a_factors_backward(d_inner, &spans, call, to_gradient);
    input_backward(device, d_x, w || call->d_x_beta != 0, d_inner, &spans);
}

void lm_lora_merge(float *dense, const lm_stored_linear *stored) {
    const lm_linear *layer = stored->layer;
    int outputs = (int)layer->outputs, inputs = (int)layer->inputs, rank = (int)layer->rank;
    float scale = layer->config->train_scaling ? tanhf(*stored->parts[LM_PART_SCALING]) : (float)layer->config->scale;
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, outputs, inputs, rank, scale, stored->parts[LM_PART_B], rank,
                stored->parts[LM_PART_A], inputs, 1, dense, inputs);
}

const lm_linear_form lm_form_lora = {
    .name = "lora",
    .peft_models = {{"lora", "y = W x + scale B A x, with W frozen", LM_MAY_RESTART},
                    {"relora", "lora, with the factors merged into W every --relora steps", LM_MERGES},
                    {"restart_lora", "lora, factored anew every --restart_every steps", LM_RESTARTS}},
    .has_scale = true,
    .declare = declare,
    .is_adapter = true,
    .settings_file = "relora_config.json",
    LM_LORA_PASSES};
