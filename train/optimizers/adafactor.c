/* Adafactor (Shazeer and Stern, 2018), as the GaLore trainers call it. */
#include "train/optimizers/parts/factored.h"

static void declare(lm_slot *slot) {
    lm_factored_declare(slot->own, slot, slot->weight);
}

static void update(lm_slot *slot, lm_step *step) {
    lm_factored_update(slot->own, slot, step);
}

const lm_method lm_method_adafactor = {.name = "adafactor",
                                       .summary = "a second moment for each row and each column",
                                       .option_groups = {&lm_momentum_option_group},
                                       .own_bytes = sizeof(lm_factored),
                                       .declare = declare,
                                       .update = update};
