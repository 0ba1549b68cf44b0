/* CoLA (Liu et al., 2025): y = B silu(A x). Forward saves z = x A^T, and backward computes silu(z) again. */
#include <math.h>

#include "common/model/linear/linear.h"

typedef struct {
    bool cola_only_lr_act;
} cola_options;

static const lm_option options[] = {
    {LM_FORM_OPTION(cola_options, cola_only_lr_act, LM_OPT_SWITCH, "true",
                    "use only the activations between the factors, and leave out SwiGLU's own SiLU in the MLP")},
    {NULL},
};

static int64_t default_rank(int64_t hidden_size) {
    return lm_max(1, hidden_size / 4);
}

static bool drops_mlp_activation(const lm_linear_config *config) {
    return ((const cola_options *)lm_options_of(config))->cola_only_lr_act;
}

static void declare(lm_part parts[LM_PARTS], lm_linear *layer) {
    lm_init init = lm_init_normal(pow((double)(layer->rank * (layer->outputs + layer->inputs)), -0.25));
    parts[LM_PART_A] = (lm_part){"lora_A", init, .backward_may_use_strips = true};
    parts[LM_PART_B] = (lm_part){"lora_B", init};
    layer->saved_width = layer->temporary_width = layer->rank;
}

static void forward(lm_tensor y, const lm_linear_call *call) {
    const lm_linear_group *group = call->group;
    const lm_product times_transpose = {.transpose_b = true, .alpha = 1};
    lm_device *device = call->device;
    lm_tensor z = call->saved, h = call->temporaries[0];
    lm_matmul_list matmuls = {.device = device};
    device->matmul(device, z, call->x, lm_stacked_weight(group->first->parts[LM_PART_A], z.cols), times_transpose);
    LM_COMPUTE(device, "s = 1 / (1 + exp(-z));  h = z * s", h, z);
    for (const lm_linear *layer = group->first; layer < group->end; layer++)
        lm_list_matmul(&matmuls, lm_outputs_of(y, layer), lm_saved_of(h, layer),
                       lm_padded_weight(layer->parts[LM_PART_B]), times_transpose);
    lm_matmul_list_run(&matmuls);
}

/* With s = sigmoid(z): d_B = d_y^T silu(z), d_z = (d_y B) * s (1 + z (1 - s)), d_A = d_z^T x and d_x = d_z A. */
static void backward(lm_tensor d_x, lm_tensor d_y, const lm_linear_call *call) {
    const lm_linear_group *group = call->group;
    const lm_parameter *a = group->first->parts[LM_PART_A];
    const lm_product to_gradient = {.transpose_a = true, .alpha = 1, .beta = call->gradient_beta};
    lm_device *device = call->device;
    lm_tensor z = call->saved, h = call->temporaries[0], d_z = call->temporaries[1];
    lm_matmul_list matmuls = {.device = device};
    for (const lm_linear *layer = group->first; layer < group->end; layer++)
        lm_list_matmul(&matmuls, lm_saved_of(d_z, layer), lm_outputs_of(d_y, layer),
                       lm_padded_weight(layer->parts[LM_PART_B]), (lm_product){.alpha = 1});
    lm_matmul_list_run(&matmuls);
    LM_COMPUTE(device, "s = 1 / (1 + exp(-z));  h = z * s;  d_z = d_z * s * (1 + z * (1 - s))", h, d_z, z);
    for (const lm_linear *layer = group->first; layer < group->end; layer++)
        lm_list_matmul(&matmuls, lm_padded_gradient(layer->parts[LM_PART_B]), lm_outputs_of(d_y, layer),
                       lm_saved_of(h, layer), to_gradient);
    lm_matmul_list_run(&matmuls);
    for (const lm_linear *layer = group->first; layer < group->end && a->strip_elements > 0; layer++)
        lm_matmul_in_strips(call->pass, layer->parts[LM_PART_A], lm_saved_of(d_z, layer), call->x, 0);
    if (a->strip_elements == 0) device->matmul(device, lm_stacked_gradient(a, z.cols), d_z, call->x, to_gradient);
    device->matmul(device, d_x, d_z, lm_stacked_weight(a, z.cols), (lm_product){.alpha = 1, .beta = call->d_x_beta});
}

const lm_linear_form lm_form_cola = {.name = "cola",
                                     .summary = "y = B silu(A x), by default with a rank of hidden_size / 4",
                                     .has_rank = true,
                                     .default_rank = default_rank,
                                     .options = options,
                                     .drops_mlp_activation = drops_mlp_activation,
                                     .declare = declare,
                                     .temporaries = 2,
                                     .group_forward = forward,
                                     .group_backward = backward,
                                     .why_unmergeable = "a silu stands between their factors"};
