/* 8-bit Adam (Dettmers et al., 2022) as bitsandbytes has it. Despite the name, decay is decoupled. */
#include "train/optimizers/parts/moments.h"

static void declare(lm_slot *slot) {
    lm_moments_declare_8bit(slot->own, slot, LM_ADAM_BITSANDBYTES, slot->weight);
}

static void update(lm_slot *slot, lm_step *step) {
    lm_moments_update(slot->own, slot, step);
}

#define SHARED                                                                                                         \
    .option_groups = {&lm_8bit_option_group}, .default_eps = 1e-8, .own_bytes = sizeof(lm_moments),                    \
    .split_grain = lm_8bit_split_grain, .quantizes_moments = true, .check = lm_8bit_check, .declare = declare,         \
    .update = update

const lm_method lm_method_adam8bit = {.name = "adam8bit", .summary = "AdamW with a byte for each moment", SHARED};

const lm_method lm_method_adam8bit_per_layer = {
    .name = "adam8bit_per_layer", .summary = "adam8bit with --per_layer", .per_layer = true, SHARED};
