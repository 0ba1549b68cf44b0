/* Dense layers, y = W x. The matrices of a group are stacked, so q, k and v take one matmul. */
#include "common/model/linear/linear.h"

/* These serve gradients that are projected on their way: d_y P and x Q^T, each [capacity, the widest basis]. */
typedef struct {
    lm_tensor projected_d_y, projected_x;
} dense_scratch;

static void declare(lm_part parts[LM_PARTS], lm_linear *layer) {
    parts[LM_PART_WEIGHT] = (lm_part){"weight", lm_init_normal(layer->init_std), .backward_may_skip = true,
                                      .backward_may_use_strips = true};
}

static void plan(const lm_linear_block *block, const lm_planner *planner) {
    dense_scratch *scratch = block->all->scratch;
    int64_t widest = 0;
    for (const lm_linear *layer = block->all->list; layer < block->all->list + block->all->count; layer++) {
        const lm_gradient_bases *bases = layer->parts[LM_PART_WEIGHT]->bases;
        if (bases) widest = lm_max(widest, lm_max(bases->left.cols, bases->right.rows));
    }
    if (widest == 0) return;
    lm_plan_activation(planner, &scratch->projected_d_y, LM_KEPT, widest);
    lm_plan_activation(planner, &scratch->projected_x, LM_KEPT, widest);
}

static void forward(lm_tensor y, const lm_linear_call *call) {
    lm_tensor w = lm_stacked_weight(call->group->first->parts[LM_PART_WEIGHT], y.cols);
    call->device->matmul(call->device, y, call->x, w, (lm_product){.transpose_b = true, .alpha = 1});
}

/* With G = d_y^T x, the projected gradient P^T G Q^T is (d_y P)^T (x Q^T), so G is never formed. */
static void projected_backward(const lm_linear *layer, lm_tensor d_y, const lm_linear_call *call) {
    const lm_gradient_bases *bases = layer->parts[LM_PART_WEIGHT]->bases;
    const dense_scratch *scratch = call->scratch;
    lm_device *device = call->device;
    lm_tensor left = lm_cols(d_y, layer->output_cols.first, layer->outputs), right = lm_cols(call->x, 0, layer->inputs);
    if (bases && bases->left.data) {
        lm_tensor projected = lm_cols(lm_in_use(call->pass, scratch->projected_d_y), 0, bases->left.cols);
        device->matmul(device, projected, left, bases->left, (lm_product){.alpha = 1});
        left = projected;
    }
    if (bases && bases->right.data) {
        lm_tensor projected = lm_cols(lm_in_use(call->pass, scratch->projected_x), 0, bases->right.rows);
        device->matmul(device, projected, right, bases->right, (lm_product){.transpose_b = true, .alpha = 1});
        right = projected;
    }
    if (layer->parts[LM_PART_WEIGHT]->strip_elements > 0)
        lm_matmul_in_strips(call->pass, layer->parts[LM_PART_WEIGHT], left, right, 0);
    else
        device->matmul(device, lm_part_gradient(layer, LM_PART_WEIGHT), left, right,
                       (lm_product){.transpose_a = true, .alpha = 1, .beta = call->gradient_beta});
}

/* The gradients form one matrix, as the weights do, unless one is projected, comes in strips or has been moved. */
static bool has_stacked_gradient(const lm_linear_group *group) {
    const lm_parameter *first = group->first->parts[LM_PART_WEIGHT];
    for (const lm_linear *layer = group->first; layer < group->end; layer++) {
        const lm_parameter *w = layer->parts[LM_PART_WEIGHT];
        if (w->bases || w->strip_elements > 0 ||
            w->gradient_offset - first->gradient_offset != w->region.offset - first->region.offset)
            return false;
    }
    return true;
}

/* d_x = d_y W, and d_W = d_y^T x. */
static void backward(lm_tensor d_x, lm_tensor d_y, const lm_linear_call *call) {
    const lm_parameter *first = call->group->first->parts[LM_PART_WEIGHT];
    lm_device *device = call->device;
    device->matmul(device, d_x, d_y, lm_stacked_weight(first, d_y.cols),
                   (lm_product){.alpha = 1, .beta = call->d_x_beta});
    if (!first->requires_grad) return;
    if (!has_stacked_gradient(call->group)) {
        for (const lm_linear *layer = call->group->first; layer < call->group->end; layer++)
            projected_backward(layer, d_y, call);
    } else {
        device->matmul(device, lm_stacked_gradient(first, d_y.cols), d_y, call->x,
                       (lm_product){.transpose_a = true, .alpha = 1, .beta = call->gradient_beta});
    }
}

static double multiplications(const lm_linear *layer, double tokens) {
    const lm_parameter *w = layer->parts[LM_PART_WEIGHT];
    lm_region gradient = lm_gradient_region(w);
    int64_t count = 2 * layer->outputs * layer->inputs + (w->requires_grad ? gradient.rows * gradient.cols : 0);
    if (w->bases) count += w->bases->left.rows * w->bases->left.cols + w->bases->right.rows * w->bases->right.cols;
    return tokens * (double)count;
}

const lm_linear_form lm_form_dense = {.name = "dense",
                                      .peft_models = {{"full-rank", "y = W x"}},
                                      .declare = declare,
                                      .group_forward = forward,
                                      .group_backward = backward,
                                      .scratch_bytes = sizeof(dense_scratch),
                                      .plan = plan,
                                      .multiplications = multiplications};
