/* Adam as PyTorch defines it: weight decay is a term of the gradient. */
#include "train/optimizers/parts/moments.h"

static void declare(lm_slot *slot) {
    lm_moments_declare(slot->own, slot, LM_ADAM_TORCH, slot->weight);
}

static void update(lm_slot *slot, lm_step *step) {
    double weight_decay = step->options->weight_decay;
    if (weight_decay != 0) {
        lm_tensor w = slot->weight, g = lm_slot_gradient(slot, step);
        LM_COMPUTE(step->device, "g = g + weight_decay * w", g, w, weight_decay);
    }
    lm_moments_move(slot->own, slot, step, 1, lm_moments_advance(slot->own, slot, step));
}

const lm_method lm_method_adam = {.name = "adam",
                                  .summary = "Adam, with weight decay in the gradient",
                                  .default_eps = 1e-8,
                                  .own_bytes = sizeof(lm_moments),
                                  .split_grain = lm_any_split,
                                  .declare = declare,
                                  .update = update};
