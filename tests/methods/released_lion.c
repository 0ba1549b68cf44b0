/* This is the example of the first release's docs/add-an-optimizer.md, with only the method and its flags renamed.
 * Users' optimizers were written from it, so it must keep working as it is. */

/* Lion (Chen et al., 2023): every weight moves by the rate, in the direction of a mix of momentum and gradient. */
#include "train/step/method.h"

static struct lion_options { double released_lion_beta1, released_lion_beta2; } options;

#define OPTION(field) LM_OPTION(struct lion_options, field, LM_OPT_REAL)

static const lm_option option_table[] = {
    {OPTION(released_lion_beta1), "0.9", "the momentum's share in the direction", .max = 1, .shapes_result = true},
    {OPTION(released_lion_beta2), "0.99", "decay of the momentum", .max = 1, .shapes_result = true},
    {NULL},
};

static const lm_option_group option_group = {"Released Lion", option_table, &options};

typedef struct {
    lm_tensor momentum;
} state; /* one for each trained tensor, at slot->own */

/* Once for each trained tensor, before any memory exists. */
static void declare(lm_slot *slot) {
    state *s = slot->own;
    lm_declare_moment(slot, &s->momentum, "exp_avg", LM_F32, slot->weight.rows, slot->weight.cols);
}

/* Once for each trained tensor in every update. */
static void update(lm_slot *slot, lm_step *step) {
    const state *s = slot->own;
    lm_tensor w = slot->weight, g = lm_slot_gradient(slot, step), m = s->momentum;
    double beta1 = options.released_lion_beta1, beta2 = options.released_lion_beta2, lr = step->lr, decay = step->decay;
    slot->steps++;
    LM_COMPUTE(step->device,
               "w = decay * w - lr * sign(beta1 * m + (1 - beta1) * g);"
               "m = beta2 * m + (1 - beta2) * g",
               w, m, g, beta1, beta2, lr, decay);
}

const lm_method lm_method_released_lion = {.name = "released_lion",
                                           .summary = "steps of one size, by the sign of the momentum",
                                           .option_groups = {&option_group},
                                           .own_bytes = sizeof(state),
                                           .declare = declare,
                                           .update = update};
