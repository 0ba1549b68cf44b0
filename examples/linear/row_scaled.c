/* A dense layer with a trained scale for each output: y = (1 + c g) * (W x), where g starts at 0 and c is a flag.
 * docs/change-the-model.md walks through this file. */
#include "common/model/linear/linear.h"

#define SCALES LM_PART_OWN

typedef struct {
    double row_scale_multiplier;
} row_scaled_options;

static const lm_option options[] = {
    {LM_FORM_OPTION(row_scaled_options, row_scale_multiplier, LM_OPT_REAL, "1", "c in y = (1 + c g) * (W x)")},
    {NULL},
};

static double multiplier(const lm_linear *layer) {
    return ((const row_scaled_options *)lm_options_of(layer->config))->row_scale_multiplier;
}

static void declare(lm_part parts[LM_PARTS], lm_linear *layer) {
    parts[LM_PART_WEIGHT] = (lm_part){"weight", lm_init_normal(layer->init_std)};
    parts[SCALES] = (lm_part){"row_scale", lm_init_constant(0), .cols = layer->outputs};
    layer->saved_width = layer->temporary_width = layer->outputs;
}

/* Forward saves z = x W^T, from which backward gets the gradient of g. */
static void forward(lm_tensor y, const lm_linear_call *call) {
    lm_device *device = call->device;
    lm_tensor w = lm_part_weight(call->layer, LM_PART_WEIGHT), g = lm_part_weight(call->layer, SCALES), z = call->saved;
    double c = multiplier(call->layer);
    device->matmul(device, z, call->x, w, (lm_product){.transpose_b = true, .alpha = 1});
    LM_COMPUTE(device, "y = (1 + c * g) * z", y, g, z, c);
}

/* With d_z = (1 + c g) * d_y: d_x = d_z W, d_W = d_z^T x, and d_g is the sum over the tokens of c z * d_y. */
static void backward(lm_tensor d_x, lm_tensor d_y, const lm_linear_call *call) {
    const lm_linear *layer = call->layer;
    lm_device *device = call->device;
    lm_tensor w = lm_part_weight(layer, LM_PART_WEIGHT), g = lm_part_weight(layer, SCALES), z = call->saved;
    lm_tensor d_z = call->temporaries[0], terms = call->temporaries[1];
    double c = multiplier(layer);
    LM_COMPUTE(device, "d_z = (1 + c * g) * d_y;  terms = c * z * d_y", d_z, terms, d_y, g, z, c);
    device->matmul(device, d_x, d_z, w, (lm_product){.alpha = 1, .beta = call->d_x_beta});
    device->matmul(device, lm_part_gradient(layer, LM_PART_WEIGHT), d_z, call->x,
                   (lm_product){.transpose_a = true, .alpha = 1, .beta = call->gradient_beta});
    lm_vector_backward(call->pass, &(lm_vector_gradient){layer->parts[SCALES], terms}, 1);
}

/* `dense` comes as W, on the host. */
static void merge(float *dense, const lm_stored_linear *stored) {
    const lm_linear *layer = stored->layer;
    for (int64_t row = 0; row < layer->outputs; row++)
        for (int64_t col = 0; col < layer->inputs; col++)
            dense[row * layer->inputs + col] *= (float)(1 + multiplier(layer) * stored->parts[SCALES][row]);
}

const lm_linear_form lm_form_row_scaled = {.name = "row_scaled",
                                           .summary = "y = (1 + c g) * (W x), with a trained g",
                                           .options = options,
                                           .declare = declare,
                                           .temporaries = 2,
                                           .forward = forward,
                                           .backward = backward,
                                           .merge = merge};
