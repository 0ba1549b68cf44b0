/* Muon (Jordan et al., 2024): a target's momentum is made nearly orthogonal by a Newton-Schulz iteration, in the
 * compute type. The other tensors take AdamW's step. */
#include "train/optimizers/parts/moments.h"
#include "train/optimizers/parts/muon_step.h"

typedef struct {
    lm_moments moments; /* A tensor that is no target has these. */
    lm_muon muon;
} state;

static void declare(lm_slot *slot) {
    state *s = slot->own;
    if (slot->is_target)
        lm_muon_declare(&s->muon, slot);
    else
        lm_moments_declare(&s->moments, slot, LM_ADAM_TORCH, slot->weight);
}

static void precondition(lm_slot *slot, lm_step *step) {
    const state *s = slot->own;
    if (slot->is_target) lm_muon_orthogonalize(&s->muon, slot, step);
}

static void update(lm_slot *slot, lm_step *step) {
    const state *s = slot->own;
    if (!slot->is_target) {
        lm_moments_update(&s->moments, slot, step);
        return;
    }
    lm_tensor w = slot->weight, rounded = lm_slot_take_rounded(slot), x = lm_muon_direction(slot);
    slot->steps++;
    double size = lm_muon_step_size(slot, step), decay = lm_muon_decay(step);
    LM_COMPUTE(step->device, "w = decay * w - size * x;  rounded = w", w, rounded, x, decay, size);
}

const lm_method lm_method_muon = {.name = "muon",
                                  .summary = "orthogonalised momentum for the blocks' matrices, AdamW for the rest",
                                  .main_lr = "muon_lr",
                                  .default_eps = 1e-8,
                                  .option_groups = {&lm_muon_option_group},
                                  .own_bytes = sizeof(state),
                                  .split_grain = lm_any_split,
                                  .declare = declare,
                                  .precondition = precondition,
                                  .update = update};
