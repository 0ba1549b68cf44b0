/* LORO (Mo et al., 2025) takes small Adam steps on the two factors of a low-rank layer, and now and then an exact step
 * on the manifold of rank-r matrices, after which all state starts again. */
#include <math.h>

#include "common/base/log.h"
#include "train/optimizers/parts/lowrank_svd.h"
#include "train/optimizers/parts/moments.h"

typedef struct {
    lm_moments moments;
    /* B's slot takes the exact step for both factors, and the rest is its scratch. */
    lm_lowrank_svd svd;
    lm_tensor z_b, z_a, b_inverse, a_inverse, overlap;
} state;

static double lr_scale_of(const lm_setup *setup, const lm_parameter *p) {
    double scale = lm_param_groups_settings(setup->groups, p->name).lr_scale;
    return isnan(scale) ? 1 : scale;
}

/* The exact step moves a layer's two factors as one. */
static lm_status check_target(const lm_setup *setup, const lm_parameter *p, lm_error *err) {
    if (!p->linear || (p->part != LM_PART_A && p->part != LM_PART_B))
        return lm_refuse(err, "--param_group: LORO's targets are factors, and %s is none; leave target=true out",
                         p->name);
    const lm_parameter *other = p->linear->parts[p->part == LM_PART_A ? LM_PART_B : LM_PART_A];
    if (other->is_target && lr_scale_of(setup, other) == lr_scale_of(setup, p)) return LM_OK;
    return lm_refuse(
        err, "--param_group: LORO steps both factors of %s as one; give them the same lr_scale, frozen and target",
        p->linear->name);
}

static lm_status check(const lm_setup *setup, lm_error *err) {
    const lm_model *model = setup->model;
    const lm_linear *layer = model->linears.list;
    while (lm_linear_is_dense(layer->config) && layer + 1 < model->linears.list + model->linears.count)
        layer++;
    bool is_two_factors = layer->parts[LM_PART_A] && layer->parts[LM_PART_B] && !layer->parts[LM_PART_WEIGHT] &&
                          !layer->parts[LM_PART_OWN] && lm_linear_is_mergeable(layer->config);
    if (!is_two_factors)
        return lm_refuse(err,
                         "--optimizer loro_optimizer: it trains layers that have two factors and no dense weight; give "
                         "--peft_model low-rank");
    for (const lm_parameter *p = model->parameters.list; p < model->parameters.list + model->parameters.count; p++)
        if (p->is_target) LM_TRY(check_target(setup, p, err));
    return lm_lowrank_svd_check(setup->model, "LORO", err);
}

static const char *schedule_option(const lm_schedule *schedule) {
    return schedule->loro_period != LM_UNSET ? "loro_period" : "cycle_length";
}

static void log_notices(const lm_setup *setup) {
    if (lm_schedule_loro_period(setup->schedule) <= 0) lm_log("there is no --loro_period, so LORO takes no exact step");
}

static void declare(lm_slot *slot) {
    state *s = slot->own;
    const lm_linear *p = slot->parameter->linear;
    lm_moments_declare(&s->moments, slot, LM_ADAM_HUGGING_FACE, slot->weight);
    if (!slot->is_target || slot->parameter->part != LM_PART_B) return;
    lm_lowrank_svd_declare(&s->svd, slot->setup, p, 2 * p->rank);
    lm_declare_scratch(slot->setup, &s->z_b, p->outputs, p->rank);
    lm_declare_scratch(slot->setup, &s->z_a, p->rank, p->inputs);
    lm_declare_scratch(slot->setup, &s->b_inverse, p->rank, p->rank);
    lm_declare_scratch(slot->setup, &s->a_inverse, p->rank, p->rank);
    lm_declare_scratch(slot->setup, &s->overlap, p->rank, p->rank);
}

static bool is_exact(const lm_step *step) {
    int64_t period = lm_schedule_loro_period(step->setup->schedule);
    return period > 0 && (step->update - step->setup->schedule->origin) % period == 0;
}

static bool refresh_is_due(const lm_slot *slot, const lm_step *step) {
    return slot->is_target && slot->parameter->part == LM_PART_B && is_exact(step);
}

/* This replaces the gradient by Adam's direction D, and returns the step size h. */
static double take_direction(lm_slot *slot, const lm_step *step) {
    const lm_moments *moments = &((const state *)slot->own)->moments;
    lm_tensor g = lm_slot_gradient(slot, step);
    double h = lm_moments_advance(moments, slot, step);
    lm_moments_direction(moments, slot, step, g, g);
    return h;
}

/* With Z_B = D_B R_A^-1 and Z_A = R_B^-T D_A, each orthonormal factor Q is widened by Q', which spans what Z has
 * outside Q. The core's top row is [R_B R_A^T - h Z_A Q_A, -h Z_A Q'_A], and its bottom row [-h Q'_B^T Z_B, 0]. The
 * paper's Algorithm 2 prints R_B at the lower left, which is no step on the manifold. */
static void exact_step(lm_slot *b, lm_slot *a, const lm_step *step) {
    const state *s = b->own;
    const lm_lowrank_svd *svd = &s->svd;
    lm_device *device = step->device;
    int64_t r = a->weight.rows;
    lm_tensor q_b = lm_cols(svd->left, 0, r), new_b = lm_cols(svd->left, r, r);
    lm_tensor q_a = lm_rows(svd->right, 0, r), new_a = lm_rows(svd->right, r, r);
    lm_tensor top = lm_rows(svd->core, 0, r), corner = lm_cols(top, 0, r), overlap = s->overlap;
    take_direction(a, step);
    double h = take_direction(b, step);
    lm_lowrank_svd_load(svd, step->workspace, b->weight, a->weight, s->b_inverse, s->a_inverse);

    device->matmul(device, s->z_b, b->raw_gradient, s->a_inverse, (lm_product){.alpha = 1});
    device->matmul(device, overlap, q_b, s->z_b, (lm_product){.transpose_a = true, .alpha = 1});
    device->matmul(device, s->z_b, q_b, overlap, (lm_product){.alpha = -1, .beta = 1});
    lm_qr(step->workspace, (lm_qr_job){.q = new_b, .x = s->z_b});
    device->matmul(device, lm_cols(lm_rows(svd->core, r, r), 0, r), new_b, s->z_b,
                   (lm_product){.transpose_a = true, .alpha = (float)-h});

    device->matmul(device, s->z_a, s->b_inverse, a->raw_gradient, (lm_product){.transpose_a = true, .alpha = 1});
    device->matmul(device, overlap, s->z_a, q_a, (lm_product){.transpose_b = true, .alpha = 1});
    device->matmul(device, s->z_a, overlap, q_a, (lm_product){.alpha = -1, .beta = 1});
    lm_qr(step->workspace, (lm_qr_job){.q = new_a, .x = s->z_a, .transposed = true});
    device->matmul(device, lm_cols(top, r, r), s->z_a, new_a, (lm_product){.transpose_b = true, .alpha = (float)-h});
    LM_COMPUTE(device, "corner = corner - h * overlap", corner, overlap, h);

    lm_lowrank_svd_split(svd, step->workspace, b->weight, a->weight);
}

static void refresh(lm_slot *b, lm_step *step) {
    lm_slot *a = lm_slot_of(step, b->parameter->linear->parts[LM_PART_A]);
    if (lm_take_turn(step->workspace)) exact_step(b, a, step);
    lm_share(step->workspace, b->weight);
    lm_share(step->workspace, a->weight);
    step->discard_state = true;
}

static void update(lm_slot *slot, lm_step *step) {
    const lm_moments *moments = &((const state *)slot->own)->moments;
    if (!slot->is_target) {
        lm_moments_update(moments, slot, step);
    } else if (!is_exact(step)) {
        const lm_model_config *config = &step->setup->model->config;
        double h = lm_moments_advance(moments, slot, step), decay = 1 - h * step->options->weight_decay;
        lm_moments_move(moments, slot, step, decay,
                        decay * h * (double)config->linear.rank / (double)config->hidden_size);
    }
}

const lm_method lm_method_loro_optimizer = {.name = "loro_optimizer",
                                            .summary = "Riemannian steps for --peft_model low-rank",
                                            .default_eps = 1e-6,
                                            .default_factor_scale = 1,
                                            .default_factor_init = LM_FACTORS_XAVIER,
                                            .own_bytes = sizeof(state),
                                            .schedule_option = schedule_option,
                                            .check = check,
                                            .log_notices = log_notices,
                                            .split_grain = lm_any_split,
                                            .declare = declare,
                                            .refresh_is_due = refresh_is_due,
                                            .refresh = refresh,
                                            .update = update};
