/* VeRA (Kopiczko et al., 2024): y = W x + s b * (B (d * (A x))), in which only the vectors b and d are trained.
 * PLANTED_MISTAKE names a mistake that the gradient check must find. */
#include <stdlib.h>

#include "common/model/linear/linear.h"

#define OUTPUT_SCALES LM_PART_OWN
#define INNER_SCALES (LM_PART_OWN + 1)

typedef struct {
    double vera_scale;
} vera_options;

static const lm_option options[] = {{LM_FORM_OPTION(vera_options, vera_scale, LM_OPT_REAL, "1", "s")}, {NULL}};

static double scale_of(const lm_linear *layer) {
    return ((const vera_options *)lm_options_of(layer->config))->vera_scale;
}

static bool is_planted(const char *mistake) {
    const char *planted = getenv("PLANTED_MISTAKE");
    return planted && strcmp(planted, mistake) == 0;
}

static void declare(lm_part parts[LM_PARTS], lm_linear *layer) {
    parts[LM_PART_WEIGHT] = (lm_part){"weight", lm_init_normal(layer->init_std), LM_FROZEN};
    parts[LM_PART_A] = (lm_part){"vera_A", lm_init_kaiming(layer->inputs), LM_FROZEN};
    parts[LM_PART_B] = (lm_part){"vera_B", lm_init_kaiming(layer->rank), LM_FROZEN};
    parts[OUTPUT_SCALES] = (lm_part){"vera_b", lm_init_constant(0), .cols = layer->outputs};
    parts[INNER_SCALES] = (lm_part){"vera_d", lm_init_constant(1), .cols = layer->rank};
    layer->saved_width = lm_aligned(layer->rank) + layer->outputs;
    layer->temporary_width = lm_max(layer->outputs, layer->rank);
}

/* Forward saves u = A x and z = B (d * u). */
static void forward(lm_tensor y, const lm_linear_call *call) {
    const lm_linear *layer = call->layer;
    const lm_product times_transpose = {.transpose_b = true, .alpha = 1};
    lm_device *device = call->device;
    lm_tensor u = lm_cols(call->saved, 0, layer->rank),
              z = lm_cols(call->saved, lm_aligned(layer->rank), layer->outputs);
    lm_tensor b = lm_part_weight(layer, OUTPUT_SCALES), d = lm_part_weight(layer, INNER_SCALES);
    lm_tensor v = lm_cols(call->temporaries[0], 0, layer->rank);
    double s = scale_of(layer);
    device->matmul(device, u, call->x, lm_part_weight(layer, LM_PART_A), times_transpose);
    LM_COMPUTE(device, "v = d * u", v, d, u);
    device->matmul(device, z, v, lm_part_weight(layer, LM_PART_B), times_transpose);
    device->matmul(device, y, call->x, lm_part_weight(layer, LM_PART_WEIGHT), times_transpose);
    LM_COMPUTE(device, "y = y + s * b * z", y, b, z, s);
}

static void backward(lm_tensor d_x, lm_tensor d_y, const lm_linear_call *call) {
    const lm_linear *layer = call->layer;
    lm_device *device = call->device;
    lm_tensor u = lm_cols(call->saved, 0, layer->rank),
              z = lm_cols(call->saved, lm_aligned(layer->rank), layer->outputs);
    lm_tensor b = lm_part_weight(layer, OUTPUT_SCALES), d = lm_part_weight(layer, INNER_SCALES);
    lm_tensor d_z = lm_cols(call->temporaries[0], 0, layer->outputs),
              d_v = lm_cols(call->temporaries[1], 0, layer->rank);
    lm_tensor b_terms = lm_cols(call->temporaries[1], 0, layer->outputs);
    lm_tensor d_terms = lm_cols(call->temporaries[0], 0, layer->rank);
    double s = is_planted("flag") ? 1 : scale_of(layer);
    LM_COMPUTE(device, "b_terms = s * z * d_y;  d_z = s * b * d_y", b_terms, d_z, z, b, d_y, s);
    lm_vector_backward(call->pass, &(lm_vector_gradient){layer->parts[OUTPUT_SCALES], b_terms}, 1);
    device->matmul(device, d_v, d_z, lm_part_weight(layer, LM_PART_B), (lm_product){.alpha = 1});
    LM_COMPUTE(device, "d_terms = d_v * u;  d_v = d_v * d", d_terms, d_v, u, d);
    if (is_planted("one value")) device->fill(device, lm_cols(d_terms, 1, 1), 0);
    lm_vector_backward(call->pass, &(lm_vector_gradient){layer->parts[INNER_SCALES], d_terms}, 1);
    device->matmul(device, d_x, d_v, lm_part_weight(layer, LM_PART_A),
                   (lm_product){.alpha = 1, .beta = call->d_x_beta});
    device->matmul(device, d_x, d_y, lm_part_weight(layer, LM_PART_WEIGHT), (lm_product){.alpha = 1, .beta = 1});
}

static void merge(float *dense, const lm_stored_linear *stored) {
    const lm_linear *layer = stored->layer;
    for (int64_t i = 0; i < layer->outputs && !is_planted("merge"); i++)
        for (int64_t r = 0; r < layer->rank; r++) {
            float factor = (float)scale_of(layer) * stored->parts[OUTPUT_SCALES][i] *
                           stored->parts[LM_PART_B][i * layer->rank + r] * stored->parts[INNER_SCALES][r];
            for (int64_t j = 0; j < layer->inputs; j++)
                dense[i * layer->inputs + j] += factor * stored->parts[LM_PART_A][r * layer->inputs + j];
        }
}

const lm_linear_form lm_form_vera = {.name = "vera",
                                     .summary = "LoRA with frozen factors and two trained vectors",
                                     .has_rank = true,
                                     .options = options,
                                     .declare = declare,
                                     .temporaries = 2,
                                     .forward = forward,
                                     .backward = backward,
                                     .merge = merge};
