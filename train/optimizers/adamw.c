/* AdamW as PyTorch defines it: W = (1 - lr * weight_decay) W, then Adam's step. Every tensor decays. */
#include "train/optimizers/parts/moments.h"

static void declare(lm_slot *slot) {
    lm_moments_declare(slot->own, slot, LM_ADAM_TORCH, slot->weight);
}

static void update(lm_slot *slot, lm_step *step) {
    lm_moments_update(slot->own, slot, step);
}

const lm_method lm_method_adamw = {.name = "adamw",
                                   .summary = "Adam with decoupled weight decay",
                                   .default_eps = 1e-8,
                                   .own_bytes = sizeof(lm_moments),
                                   .split_grain = lm_any_split,
                                   .declare = declare,
                                   .update = update};
