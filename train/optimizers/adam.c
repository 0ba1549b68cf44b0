/* Adam, AdamW and 8-bit Adam. parts/moments.c has their moments and their fused step. Every tensor decays. */
#include "train/optimizers/parts/moments.h"

static void declare(lm_slot *slot) {
    lm_moments_declare(slot->own, slot, LM_ADAM_TORCH, slot->weight);
}

static void declare_8bit(lm_slot *slot) {
    lm_moments_declare_8bit(slot->own, slot, LM_ADAM_BITSANDBYTES, slot->weight);
}

/* AdamW's weight decay is decoupled, as in PyTorch: W is multiplied by 1 - lr * weight_decay. 8-bit Adam (Dettmers et
 * al., 2022) follows bitsandbytes, where it is decoupled too, despite the name. */
static void update_adamw(lm_slot *slot, lm_step *step) {
    lm_moments_update(slot->own, slot, step);
}

/* Adam's weight decay is a term of the gradient, as in PyTorch. */
static void update_adam(lm_slot *slot, lm_step *step) {
    double weight_decay = step->options->weight_decay;
    if (weight_decay != 0) {
        lm_tensor w = slot->weight, g = lm_slot_gradient(slot, step);
        LM_COMPUTE(step->device, "g = g + weight_decay * w", g, w, weight_decay);
    }
    lm_moments_move(slot->own, slot, step, 1, lm_moments_advance(slot->own, slot, step));
}

#define ADAM .default_eps = 1e-8, .own_bytes = sizeof(lm_moments), .split_grain = lm_any_split, .declare = declare

const lm_method lm_method_adamw = {
    .name = "adamw", .summary = "Adam with decoupled weight decay", .update = update_adamw, ADAM};

const lm_method lm_method_adam = {
    .name = "adam", .summary = "Adam, with weight decay in the gradient", .update = update_adam, ADAM};

#define ADAM_8BIT                                                                                                      \
    .option_groups = {&lm_8bit_option_group}, .default_eps = 1e-8, .quantizes_moments = true,                          \
    .own_bytes = sizeof(lm_moments), .split_grain = lm_8bit_split_grain, .check = lm_8bit_check,                       \
    .declare = declare_8bit, .update = update_adamw

const lm_method lm_method_adam8bit = {.name = "adam8bit", .summary = "AdamW with a byte for each moment", ADAM_8BIT};

const lm_method lm_method_adam8bit_per_layer = {
    .name = "adam8bit_per_layer", .summary = "adam8bit with --per_layer", .per_layer = true, ADAM_8BIT};
