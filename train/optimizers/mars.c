/* MARS (Yuan et al., 2024), in its approximate AdamW form: a matrix's gradient is corrected by its change since the
 * last step and clipped to a norm of 1, and AdamW runs on that. Vectors take AdamW with settings of their own. */
#include <math.h>

#include "train/optimizers/parts/moments.h"
#include "train/optimizers/parts/vectors.h"

static const double VECTOR_LR = 3e-3, VECTOR_BETA1 = 0.9, VECTOR_BETA2 = 0.95;

static struct mars_options { double mars_gamma, weight_decay_1d; } options;

#define OPTION(field) LM_OPTION(struct mars_options, field, LM_OPT_REAL)

static const lm_option option_table[] = {
    {OPTION(mars_gamma), "0.025", "the weight of the variance-reduction term that corrects the gradient",
     .shapes_result = true},
    {OPTION(weight_decay_1d), "0.1", "the weight decay of norm weights and biases, in place of --weight_decay",
     .shapes_result = true},
    {NULL},
};

static const lm_option_group option_group = {"MARS", option_table, &options};

typedef struct {
    lm_moments moments;
    lm_tensor last_gradient;
    lm_tensor norm; /* This is [1, 1] scratch. */
} state;

/* The last gradient counts as a moment, so that ReLoRA's resets clear that of factors which have been drawn anew. */
static void declare(lm_slot *slot) {
    state *s = slot->own;
    lm_moments_declare(&s->moments, slot, LM_ADAM_TORCH, slot->weight);
    if (!lm_takes_matrix_rule(slot)) return;
    lm_declare_moment(slot, &s->last_gradient, "last_grad", LM_F32, slot->weight.rows, slot->weight.cols);
    lm_declare_scratch(slot->setup, &s->norm, 1, 1);
}

static void update_vector(const state *s, lm_slot *slot, const lm_step *step) {
    lm_optimizer_options settings = *step->options;
    settings.adam_beta1 = VECTOR_BETA1;
    settings.adam_beta2 = VECTOR_BETA2;
    if (!slot->has_group_decay) settings.weight_decay = options.weight_decay_1d;
    lm_step vector_step = lm_vector_step(step, &settings, VECTOR_LR);
    lm_moments_update(&s->moments, slot, &vector_step);
}

/* The corrected gradient C = G + gamma beta1 / (1 - beta1) (G - G') takes the gradient's memory. */
static void update_matrix(const state *s, lm_slot *slot, const lm_step *step) {
    lm_device *device = step->device;
    lm_tensor c = slot->raw_gradient, last = s->last_gradient, norm = s->norm;
    double beta1 = step->options->adam_beta1, beta2 = step->options->adam_beta2, eps = step->options->adam_eps;
    double scale = slot->gradient_scale, correction = options.mars_gamma * beta1 / (1 - beta1);
    LM_COMPUTE(device, "g = scale * c;  c = g + correction * (g - last);  last = g", c, last, scale, correction);
    device->summarize(device, norm, c, LM_NORM);
    LM_COMPUTE(device, "norm = max(1, norm)", norm);

    lm_tensor w = slot->weight, rounded = lm_slot_take_rounded(slot), m = s->moments.m, v = s->moments.v;
    double h = lm_moments_advance(&s->moments, slot, step), decay = step->decay;
    double root_scale = 1 / sqrt(1 - pow(beta2, (double)slot->steps));
    LM_COMPUTE(device,
               "g = c / norm;" LM_MOMENTS_FORMULA "w = decay * w - h * m / (root_scale * sqrt(v) + eps);  rounded = w",
               w, rounded, c, norm, m, v, beta1, beta2, decay, h, root_scale, eps);
}

static void update(lm_slot *slot, lm_step *step) {
    if (lm_takes_matrix_rule(slot))
        update_matrix(slot->own, slot, step);
    else
        update_vector(slot->own, slot, step);
}

/* C is clipped by the norm of a whole tensor, so there is no split_grain. */
const lm_method lm_method_mars = {.name = "mars",
                                  .summary = "AdamW on a gradient that is corrected by its change since the last step",
                                  .default_lr = 3e-3,
                                  .default_eps = 1e-8,
                                  .default_beta1 = 0.95,
                                  .default_beta2 = 0.99,
                                  .option_groups = {&option_group, &lm_vector_option_group},
                                  .own_bytes = sizeof(state),
                                  .declare = declare,
                                  .update = update};
