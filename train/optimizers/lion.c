/* Lion (Chen et al., 2023) moves every weight by the learning rate, in the direction of a mix of its momentum and its
 * gradient. --adam_beta1 weighs that mix, and --adam_beta2 is the decay of the momentum. */
#include "train/optimizers/parts/moments.h"

static void declare(lm_slot *slot) {
    lm_declare_moment(slot, slot->own, LM_FIRST_MOMENT_NAME, LM_F32, slot->weight.rows, slot->weight.cols);
}

static void update(lm_slot *slot, lm_step *step) {
    lm_tensor w = slot->weight, rounded = lm_slot_take_rounded(slot), raw = slot->raw_gradient;
    lm_tensor m = *(lm_tensor *)slot->own;
    double beta1 = step->options->adam_beta1, beta2 = step->options->adam_beta2;
    double scale = slot->gradient_scale, lr = step->lr, decay = step->decay;
    slot->steps++;
    LM_COMPUTE(step->device,
               "g = scale * raw;"
               "w = decay * w - lr * sign(beta1 * m + (1 - beta1) * g);"
               "m = beta2 * m + (1 - beta2) * g;"
               "rounded = w",
               w, rounded, raw, m, scale, beta1, beta2, lr, decay);
}

const lm_method lm_method_lion = {.name = "lion",
                                  .summary = "steps of one size, by the sign of the momentum",
                                  .default_beta1 = 0.9,
                                  .default_beta2 = 0.99,
                                  .own_bytes = sizeof(lm_tensor),
                                  .split_grain = lm_any_split,
                                  .declare = declare,
                                  .update = update};
