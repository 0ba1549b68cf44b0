/* LDAdam (Robert et al., 2024) runs Adam in a subspace that moves in every step. A power step takes a target's basis P
 * to the next one, N, and both moments are carried over. What the projection and that move lose is kept as an error E,
 * which joins the next gradient: A = G + E. The other tensors take AdamW's step.
 *
 * The formulas are for the left side, which a matrix with m <= n takes: P is [m, r], and the moments are [r, n]. */
#include <math.h>

#include "train/optimizers/parts/moments.h"
#include "train/optimizers/parts/projector.h"

static struct ldadam_options { double ldadam_rho; } options;

static const lm_option option_table[] = {
    {LM_OPTION(struct ldadam_options, ldadam_rho, LM_OPT_REAL), "0.908",
     "the next subspace is fitted to rho x first moment + (1 - rho) x gradient", .max = 1, .shapes_result = true},
    {NULL},
};

static const lm_option_group option_group = {"LDAdam", option_table, &options};

typedef struct {
    lm_moments moments;
    lm_basis basis;
    lm_tensor error; /* This holds A from `precondition` to `update`. */

    /* The rest is scratch. */
    lm_tensor reduced, carried, variance, carried_variance; /* These have the moments' shape. */
    lm_tensor square;                                       /* [r, r] */
    lm_basis both;                                          /* This is P beside N. */
    lm_tensor coefficients;                                 /* The error changes by `both` times these [2 r, n]. */
} state;

static lm_status check(const lm_setup *setup, lm_error *err) {
    const lm_parameters *parameters = &setup->model->parameters;
    int64_t rank = lm_projector_rank(setup), limit = rank;
    const char *narrowest = NULL;
    for (const lm_parameter *p = parameters->list; p < parameters->list + parameters->count; p++) {
        int64_t side = lm_min(p->region.rows, p->region.cols);
        if (!p->is_target || lm_is_frozen(p) || side >= limit) continue;
        limit = side;
        narrowest = p->name;
    }
    if (!narrowest) return LM_OK;
    return lm_refuse(err, "--%s %" PRId64 ": LDAdam's rank is above the smaller side of %s; give at most %" PRId64,
                     lm_projector_settings.opt_rank > 0 ? "opt_rank" : "rank", rank, narrowest, limit);
}

static void log_notices(const lm_setup *setup) {
    (void)setup;
    const lm_option_use uses[] = {{"update_proj_gap", false}, {"proj_type", false}, {"svd_method", false}, {NULL}};
    lm_options_log_unused(lm_projector_option_group.options, &lm_projector_settings, uses, "optimizer", "ldadam");
}

static void declare_like(const lm_setup *setup, lm_tensor *scratch, lm_tensor like) {
    lm_declare_scratch(setup, scratch, like.rows, like.cols);
}

/* The error counts as a moment: it is a sum of gradients, so ReLoRA's resets must clear it. The authors
 * let backward accumulate onto it, which saves its memory. Then G would never exist alone, so it could be neither
 * measured nor clipped, and a step that is not finite would destroy the error. */
static void declare(lm_slot *slot) {
    state *s = slot->own;
    if (!slot->is_target) {
        lm_moments_declare(&s->moments, slot, LM_ADAM_TORCH, slot->weight);
        return;
    }
    const lm_setup *setup = slot->setup;
    int64_t rows = slot->weight.rows, cols = slot->weight.cols, rank = lm_projector_rank(setup);
    lm_side side = rows <= cols ? LM_LEFT : LM_RIGHT;
    lm_tensor vectors = lm_basis_shape(side, rows, cols, rank).vectors;
    lm_tensor reduced = lm_basis_shape(lm_other_side(side), rows, cols, rank).vectors;
    s->basis.side = s->both.side = side;
    lm_moments_declare(&s->moments, slot, LM_ADAM_TORCH, reduced);
    lm_declare_state(slot, &s->basis.vectors, side == LM_LEFT ? "left_basis" : "right_basis", LM_F32, vectors.rows,
                     vectors.cols);
    lm_declare_moment(slot, &s->error, "error", LM_F32, rows, cols);

    declare_like(setup, &s->reduced, reduced);
    declare_like(setup, &s->carried, reduced);
    declare_like(setup, &s->variance, reduced);
    declare_like(setup, &s->carried_variance, reduced);
    lm_declare_scratch(setup, &s->square, rank, rank);
    declare_like(setup, &s->both.vectors, lm_basis_shape(side, rows, cols, 2 * rank).vectors);
    declare_like(setup, &s->coefficients, lm_basis_shape(lm_other_side(side), rows, cols, 2 * rank).vectors);
    lm_workspace_reserve_svd(setup->workspace, rows, cols, rank, 1);
    lm_workspace_reserve_qr(setup->workspace, vectors.rows, vectors.cols);
}

/* N is kept in the gradient's memory, which is free once A has been formed. */
static lm_basis next_basis(const state *s, const lm_slot *slot) {
    lm_basis next = s->basis;
    next.vectors.data = slot->raw_gradient.data;
    return next;
}

/* This returns 1 / (1 - beta^t), or 0 before the first step, when the moments that it would multiply are 0. */
static double inverse_bias_correction(double beta, int64_t t) {
    return t > 0 ? 1 / (1 - pow(beta, (double)t)) : 0;
}

/* N is the orthonormal factor of B (B^T P), where B = rho P M / b1 + (1 - rho) A. B is never formed: P is orthonormal,
 * so T = P^T B = rho M / b1 + (1 - rho) P^T A, and B T^T = rho / b1 P (M T^T) + (1 - rho) A T^T. */
static void power_step(const state *s, const lm_slot *slot, const lm_step *step, lm_basis next) {
    lm_device *device = step->device;
    lm_tensor t = s->reduced, m = s->moments.m;
    lm_basis far = {lm_other_side(next.side), t};
    double of_m = options.ldadam_rho * inverse_bias_correction(step->options->adam_beta1, slot->steps);
    double of_a = 1 - options.ldadam_rho;
    lm_basis_down(s->basis, device, t, s->error, of_a);
    LM_COMPUTE(device, "t = t + of_m * m", t, m, of_m);
    lm_basis_down(far, device, next.vectors, s->error, of_a);
    lm_basis_down(far, device, s->square, m, of_m);
    lm_basis_up(s->basis, device, next.vectors, s->square, 1, 1);
    lm_batched_qr(step->workspace,
                  (lm_qr_job){.q = next.vectors, .x = next.vectors, .transposed = next.side == LM_RIGHT});
}

/* Every rank forms A, and one of them finds N. */
static void precondition(lm_slot *slot, lm_step *step) {
    const state *s = slot->own;
    if (!slot->is_target) return;
    lm_tensor a = s->error, g = slot->raw_gradient;
    lm_basis next = next_basis(s, slot);
    double scale = slot->gradient_scale;
    LM_COMPUTE(step->device, "a = a + scale * g", a, g, scale);
    if (lm_take_turn(step->workspace)) {
        if (slot->steps == 0)
            lm_basis_find(next, step->workspace, a);
        else
            power_step(s, slot, step, next);
    }
    lm_share(step->workspace, next.vectors);
}

/* This returns the first or the second half of vectors that have the shape of a basis on this side. */
static lm_tensor half_of(lm_tensor x, lm_side side, int half) {
    return side == LM_LEFT ? lm_cols(x, half * (x.cols / 2), x.cols / 2) : lm_rows(x, half * (x.rows / 2), x.rows / 2);
}

/* With C = N^T P, this sets `carried` to C M, and `carried_variance` to (C * C) (V / b2 - M^2 / b1^2), where the
 * product C * C is element-wise. */
static void carry_moments(const state *s, lm_device *device, lm_basis next, double over_b1, double over_b2) {
    lm_tensor c = s->square, m = s->moments.m, v = s->moments.v, variance = s->variance;
    lm_basis change = {next.side, c};
    lm_basis_down(next, device, c, s->basis.vectors, 1);
    lm_basis_up(change, device, s->carried, m, 1, 0);
    LM_COMPUTE(device, "c = c * c", c);
    LM_COMPUTE(device, "mean = over_b1 * m;  variance = over_b2 * v - mean * mean", variance, m, v, over_b1, over_b2);
    lm_basis_up(change, device, s->carried_variance, variance, 1, 0);
}

/* With R = N^T A and k = beta1 / (1 - beta1), the new error is A + P (k M) - N (R + k C M), which is one matmul. */
static void update(lm_slot *slot, lm_step *step) {
    const state *s = slot->own;
    if (!slot->is_target) {
        lm_moments_update(&s->moments, slot, step);
        return;
    }
    lm_device *device = step->device;
    lm_basis next = next_basis(s, slot);
    double beta1 = step->options->adam_beta1, beta2 = step->options->adam_beta2, eps = step->options->adam_eps;
    double over_b1 = inverse_bias_correction(beta1, slot->steps), b2 = 1 - pow(beta2, (double)slot->steps);
    carry_moments(s, device, next, over_b1, inverse_bias_correction(beta2, slot->steps));
    lm_basis_down(next, device, s->reduced, s->error, 1);
    lm_log_energy_share(slot, step, LM_KEPT_ENERGY, s->reduced, s->error);

    lm_tensor g = s->reduced, m = s->moments.m, v = s->moments.v, carried = s->carried, variance = s->carried_variance;
    lm_tensor of_p = half_of(s->coefficients, lm_other_side(next.side), 0);
    lm_tensor of_n = half_of(s->coefficients, lm_other_side(next.side), 1);
    double h = lm_moments_advance(&s->moments, slot, step), k = beta1 / (1 - beta1);
    double root_scale = sqrt(inverse_bias_correction(beta2, slot->steps));
    LM_COMPUTE(device,
               "of_p = k * m;  of_n = -(g + k * carried);"
               "mean = over_b1 * carried;  v = b2 * abs(variance + mean * mean);  m = carried;" LM_MOMENTS_FORMULA
               "g = m / (root_scale * sqrt(v) + eps)",
               of_p, of_n, g, m, v, carried, variance, k, over_b1, b2, beta1, beta2, root_scale, eps);

    lm_tensor p = s->basis.vectors, n = next.vectors;
    lm_tensor first = half_of(s->both.vectors, next.side, 0), second = half_of(s->both.vectors, next.side, 1);
    LM_COMPUTE(device, "first = p;  second = n;  p = n", first, second, p, n);
    lm_basis_up(s->both, device, s->error, s->coefficients, 1, 1);
    lm_basis_up(next, device, slot->weight, s->reduced, -h, step->decay);
}

const lm_method lm_method_ldadam = {.name = "ldadam",
                                    .summary = "AdamW in a subspace that moves in every step, with error feedback",
                                    .default_lr = 1e-3,
                                    .default_rank = 16,
                                    .default_eps = 1e-8,
                                    .default_beta1 = 0.908,
                                    .default_beta2 = 0.99,
                                    .option_groups = {&option_group, &lm_projector_option_group},
                                    .own_bytes = sizeof(state),
                                    .split_grain = lm_any_split,
                                    .projection_rank = lm_projector_rank,
                                    .check = check,
                                    .log_notices = log_notices,
                                    .declare = declare,
                                    .precondition = precondition,
                                    .update = update};
