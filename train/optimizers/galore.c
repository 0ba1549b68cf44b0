/* GaLore (Zhao et al., 2024): an optimizer runs on the projected gradient, and its step is projected back. */
#include "train/optimizers/adafactor.h"
#include "train/optimizers/parts/channels.h"
#include "train/optimizers/parts/moments.h"
#include "train/optimizers/parts/projector.h"

static struct galore_options { bool galore_use_nl; } options;

static const lm_option option_table[] = {
    {LM_OPTION(struct galore_options, galore_use_nl, LM_OPT_SWITCH), NULL, "add Fira's norm-growth limiter",
     .shapes_result = true},
    {NULL},
};

static const lm_option_group limiter_group = {"GaLore with AdamW", option_table, &options};

typedef struct {
    lm_projector projector;
    lm_moments moments;
    lm_adafactor adafactor;
    lm_limiter limiter;
} state;

/* This returns a tensor with the shape of the gradient that the inner optimizer sees. */
static lm_tensor declare_projector(lm_slot *slot) {
    state *s = slot->own;
    if (!slot->is_target) return slot->weight;
    lm_projector_declare(&s->projector, slot);
    lm_projector_declare_svd(&s->projector, slot->setup, slot->weight.rows, slot->weight.cols);
    return s->projector.reduced;
}

static void declare_adamw(lm_slot *slot) {
    state *s = slot->own;
    lm_moments_declare(&s->moments, slot, LM_ADAM_HUGGING_FACE, declare_projector(slot));
    if (slot->is_target && options.galore_use_nl) lm_limiter_declare(&s->limiter, slot);
}

static void declare_8bit(lm_slot *slot) {
    state *s = slot->own;
    lm_moments_declare_8bit(&s->moments, slot, lm_8bit_projected_form(), declare_projector(slot));
}

static void declare_adafactor(lm_slot *slot) {
    state *s = slot->own;
    lm_adafactor_declare(&s->adafactor, slot, declare_projector(slot));
}

static void refresh(lm_slot *slot, lm_step *step) {
    const state *s = slot->own;
    lm_projector_refresh(&s->projector, slot, step);
}

static void update_adam(lm_slot *slot, lm_step *step) {
    const state *s = slot->own;
    const lm_projector *p = &s->projector;
    if (!slot->is_target) {
        lm_moments_update(&s->moments, slot, step);
        return;
    }
    double scale = lm_projector_settings.galore_scale, h = lm_moments_advance(&s->moments, slot, step);
    lm_projector_down(p, slot, step->device);
    lm_log_gradient_share(slot, step, LM_KEPT_ENERGY, p->reduced);
    lm_moments_direction(&s->moments, slot, step, p->direction, p->reduced);
    /* The bases are orthonormal, so the step has the norm of its projection. */
    if (s->limiter.last_norm.data) lm_limit(&s->limiter, step->device, p->direction, p->direction, scale);
    lm_projector_up(p, step->device, slot->weight, p->direction, -step->decay * h * scale, step->decay);
}

static void update_adafactor(lm_slot *slot, lm_step *step) {
    const state *s = slot->own;
    const lm_projector *p = &s->projector;
    if (!slot->is_target) {
        lm_adafactor_update(&s->adafactor, slot, step);
        return;
    }
    lm_projector_down(p, slot, step->device);
    lm_log_gradient_share(slot, step, LM_KEPT_ENERGY, p->reduced);
    lm_adafactor_direction(&s->adafactor, slot, step, p->reduced);
    lm_projector_up(p, step->device, slot->weight, p->reduced, -lm_projector_settings.galore_scale, step->decay);
}

#define GALORE(own_group)                                                                                              \
    .option_groups = {&lm_projector_option_group, &lm_galore_scale_option_group, own_group}, .projects_only = true,    \
    .own_bytes = sizeof(state), .projection_rank = lm_projector_rank, .refresh_is_due = lm_projector_is_due,           \
    .refresh = refresh, .refresh_is_repeatable = true

const lm_method lm_method_galore_adamw = {.name = "galore_adamw",
                                          .summary = "AdamW on the gradient's leading singular directions",
                                          .default_eps = 1e-6,
                                          .split_grain = lm_any_split,
                                          .declare = declare_adamw,
                                          .update = update_adam,
                                          GALORE(&limiter_group)};

#define GALORE_8BIT                                                                                                    \
    .default_eps = 1e-6, .choose_default_eps = lm_8bit_projected_eps, .quantizes_moments = true,                       \
    .check = lm_8bit_check, .split_grain = lm_8bit_split_grain, .declare = declare_8bit, .update = update_adam,        \
    GALORE(&lm_8bit_option_group)

const lm_method lm_method_galore_adamw8bit = {
    .name = "galore_adamw8bit", .summary = "GaLore with a byte for each moment", GALORE_8BIT};

const lm_method lm_method_galore_adamw8bit_per_layer = {.name = "galore_adamw8bit_per_layer",
                                                        .summary = "galore_adamw8bit with --per_layer",
                                                        .per_layer = true,
                                                        GALORE_8BIT};

const lm_method lm_method_galore_adafactor = {.name = "galore_adafactor",
                                              .summary = "GaLore with Adafactor",
                                              .declare = declare_adafactor,
                                              .update = update_adafactor,
                                              GALORE(&lm_momentum_option_group)};
