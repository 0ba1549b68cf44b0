/* Fira (Chen et al., 2024) takes GaLore's step, plus the rest of the gradient, scaled as Adam scaled its projection. */
#include "train/optimizers/parts/channels.h"
#include "train/optimizers/parts/moments.h"
#include "train/optimizers/parts/projector.h"

typedef struct {
    lm_projector projector;
    lm_moments moments;
    lm_channels channels;
} state;

static lm_status check(const lm_setup *setup, lm_error *err) {
    (void)setup;
    if (lm_projector_settings.proj_type != LM_PROJECT_FULL) return LM_OK;
    return lm_refuse(err, "--proj_type full: Fira scales rows or columns, and it keeps neither; use std");
}

static void declare(lm_slot *slot) {
    state *s = slot->own;
    lm_projector *p = &s->projector;
    if (slot->is_target) {
        lm_projector_declare(p, slot);
        lm_projector_declare_svd(p, slot->setup, slot->weight.rows, slot->weight.cols);
        lm_channels_declare(&s->channels, slot, p->bases[0].side == LM_LEFT ? LM_EACH_COLUMN : LM_EACH_ROW);
    }
    lm_moments_declare(&s->moments, slot, LM_ADAM_HUGGING_FACE, slot->is_target ? p->reduced : slot->weight);
}

static void refresh(lm_slot *slot, lm_step *step) {
    const state *s = slot->own;
    lm_projector_refresh(&s->projector, slot, step);
}

static void update(lm_slot *slot, lm_step *step) {
    const state *s = slot->own;
    const lm_projector *p = &s->projector;
    if (!slot->is_target) {
        lm_moments_update(&s->moments, slot, step);
        return;
    }
    lm_device *device = step->device;
    double scale = lm_projector_settings.galore_scale, h = lm_moments_advance(&s->moments, slot, step);
    lm_projector_down(p, slot, device);
    lm_log_gradient_share(slot, step, LM_KEPT_ENERGY, p->reduced);
    lm_moments_direction(&s->moments, slot, step, p->direction, p->reduced);

    /* The scale is inside the residual, as in the authors' program. */
    lm_tensor w = slot->weight, residual = slot->raw_gradient;
    lm_projector_up(p, device, residual, p->reduced, -scale, slot->gradient_scale);
    lm_tensor factors = lm_channel_factors(&s->channels, device, p->direction, p->reduced, residual, 1);
    LM_COMPUTE(device, "w = w - h * (factors * residual)", w, residual, factors, h);
    lm_projector_up(p, device, w, p->direction, -step->decay * h * scale, step->decay);
}

const lm_method lm_method_fira_adamw = {
    .name = "fira_adamw",
    .summary = "GaLore, plus the scaled rest of the gradient",
    .option_groups = {&lm_projector_option_group, &lm_galore_scale_option_group, &lm_channels_option_group},
    .default_eps = 1e-6,
    .own_bytes = sizeof(state),
    .projection_rank = lm_projector_rank,
    .check = check,
    .split_grain = lm_any_split,
    .declare = declare,
    .refresh_is_due = lm_projector_is_due,
    .refresh = refresh,
    .update = update};
