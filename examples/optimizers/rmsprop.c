/* RMSprop with momentum (Tieleman and Hinton, 2012), as torch.optim.RMSprop defines it. To use it, copy this file to
 * train/optimizers/ and add ROW(rmsprop) to registry.c there. docs/add-an-optimizer.md walks through it. */
#include "train/step/method.h"

static struct rmsprop_options { double rmsprop_alpha, rmsprop_momentum, rmsprop_eps; } options;

#define OPTION(field) LM_OPTION(struct rmsprop_options, field, LM_OPT_REAL)

static const lm_option option_table[] = {
    {OPTION(rmsprop_alpha), "0.99", "the decay of the mean square gradient", .max = 1, .shapes_result = true},
    {OPTION(rmsprop_momentum), "0.9", "the decay of the momentum", .max = 1, .shapes_result = true},
    {OPTION(rmsprop_eps), "1e-8", "this is added to the root mean square", .min = 1e-30, .shapes_result = true},
    {NULL},
};

static const lm_option_group option_group = {"RMSprop", option_table, &options};

/* Each trained tensor has one of these, at slot->own. */
typedef struct {
    lm_tensor square_avg, momentum;
} state;

/* This is called for each trained tensor while the run is planned, before any memory exists. */
static void declare(lm_slot *slot) {
    state *s = slot->own;
    lm_declare_moment(slot, &s->square_avg, "square_avg", LM_F32, slot->weight.rows, slot->weight.cols);
    lm_declare_moment(slot, &s->momentum, "momentum_buffer", LM_F32, slot->weight.rows, slot->weight.cols);
}

/* This is called for each trained tensor in every step. Weight decay is a term of the gradient. */
static void update(lm_slot *slot, lm_step *step) {
    const state *s = slot->own;
    lm_tensor w = slot->weight, gradient = lm_slot_gradient(slot, step), v = s->square_avg, b = s->momentum;
    double alpha = options.rmsprop_alpha, mu = options.rmsprop_momentum, eps = options.rmsprop_eps;
    double lr = step->lr, weight_decay = step->options->weight_decay;
    slot->steps++;
    LM_COMPUTE(step->device,
               "g = gradient + weight_decay * w;"
               "v = alpha * v + (1 - alpha) * g * g;"
               "b = mu * b + g / (sqrt(v) + eps);"
               "w = w - lr * b",
               w, gradient, v, b, alpha, mu, eps, lr, weight_decay);
    lm_log_norm(slot, step, "momentum_norm", b);
}

const lm_method lm_method_rmsprop = {.name = "rmsprop",
                                     .summary = "the gradient over its running root mean square, with momentum",
                                     .option_groups = {&option_group},
                                     .own_bytes = sizeof(state),
                                     .split_grain = lm_any_split,
                                     .declare = declare,
                                     .update = update};
