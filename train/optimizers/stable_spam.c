/* Stable-SPAM (Huang et al., 2025): each gradient is clipped against the average of its largest entry and scaled by
 * the average of its norm, before Adam. The order of the reset's steps is the published program's. */
#include <math.h>

#include "train/optimizers/parts/moments.h"
#include "train/optimizers/parts/reset_gap.h"

static struct stable_spam_options {
    double gamma1, gamma2, gamma3, eta;
    int64_t total_T;
} options;

#define OPTION(field, type) LM_OPTION(struct stable_spam_options, field, type)
#define SHARE .max = 1, .shapes_result = true

static const lm_option option_table[] = {
    {OPTION(gamma1, LM_OPT_REAL), "0.85", "decay of the mean norm; -1 takes --adam_beta1", .min = -1, SHARE},
    {OPTION(gamma2, LM_OPT_REAL), "0.999", "decay of the mean square norm", SHARE},
    {OPTION(gamma3, LM_OPT_REAL), "0.999", "decay of the mean largest entry", SHARE},
    {OPTION(total_T, LM_OPT_COUNT), "20000", "updates in which the first moments' decay falls", .max = 1e12,
     .shapes_result = true},
    {OPTION(eta, LM_OPT_REAL), "0.5", "what multiplies that decay by then", SHARE},
    {NULL},
};

static const lm_option_group option_group = {"Stable-SPAM", option_table, &options};

typedef struct {
    lm_moments moments;
    lm_tensor mean_largest, mean_norm, mean_square_norm;
    lm_tensor summary, bound; /* scratch */
} state;

static lm_status check(const lm_setup *setup, lm_error *err) {
    (void)setup;
    const double gammas[] = {options.gamma1 == -1 ? 0 : options.gamma1, options.gamma2, options.gamma3};
    for (int i = 0; i < 3; i++)
        if (gammas[i] < 0 || gammas[i] >= 1)
            return lm_refuse(err, "--gamma%d: %g is no decay rate; give at least 0 and less than 1", i + 1, gammas[i]);
    return LM_OK;
}

static void declare(lm_slot *slot) {
    state *s = slot->own;
    lm_moments_declare(&s->moments, slot, LM_ADAM_TORCH, slot->weight);
    lm_declare_state(slot, &s->mean_largest, "mean_largest", LM_F32, 1, 1);
    lm_declare_state(slot, &s->mean_norm, "mean_norm", LM_F32, 1, 1);
    lm_declare_state(slot, &s->mean_square_norm, "mean_square_norm", LM_F32, 1, 1);
    lm_declare_scratch(slot->setup, &s->summary, 1, 1);
    lm_declare_scratch(slot->setup, &s->bound, 1, 1);
}

static void clip(const state *s, lm_device *device, lm_tensor g, double t) {
    lm_tensor mean = s->mean_largest, largest = s->summary, bound = s->bound;
    double gamma = options.gamma3, correction = 1 - pow(gamma, t);
    device->summarize(device, largest, g, LM_LARGEST_MAGNITUDE);
    LM_COMPUTE(device, "mean = gamma * mean + (1 - gamma) * largest;  bound = mean / correction", mean, bound, largest,
               gamma, correction);
    LM_COMPUTE(device, "g = abs(g) > bound ? g / largest * bound : g", g, largest, bound);
}

/* Gives the [1, 1] factor that brings g to its new norm. */
static lm_tensor rescale(const state *s, const lm_step *step, lm_tensor g, double t, double sigma) {
    lm_tensor p = s->mean_norm, q = s->mean_square_norm, norm = s->summary, factor = s->bound;
    double gamma1 = sigma * (options.gamma1 == -1 ? step->options->adam_beta1 : options.gamma1);
    double gamma2 = options.gamma2, c1 = 1 - pow(gamma1, t), c2 = 1 - pow(gamma2, t), eps = step->options->adam_eps;
    step->device->summarize(step->device, norm, g, LM_NORM);
    LM_COMPUTE(step->device,
               "p = gamma1 * p + (1 - gamma1) * norm;  q = gamma2 * q + (1 - gamma2) * norm * norm;"
               "factor = p / c1 / (sqrt(q / c2) + eps) / max(norm, 1e-30)",
               p, q, factor, norm, gamma1, gamma2, c1, c2, eps);
    return factor;
}

static void update(lm_slot *slot, lm_step *step) {
    const state *s = slot->own;
    lm_tensor w = slot->weight, rounded = lm_slot_take_rounded(slot), gradient = lm_slot_gradient(slot, step);
    double angle = M_PI * (double)step->update / (double)(options.total_T + 1);
    double sigma = options.eta + (1 - options.eta) * (1 + cos(angle)) / 2;
    clip(s, step->device, gradient, (double)++slot->steps);
    lm_tensor factor = rescale(s, step, gradient, (double)slot->steps, sigma), m = s->moments.m, v = s->moments.v;

    bool resets = lm_since_reset(step->update) == 0;
    if (resets) slot->steps = 1;
    double beta1 = sigma * step->options->adam_beta1, beta2 = step->options->adam_beta2, t = (double)slot->steps;
    double size = step->lr / (1 - pow(beta1, t)), root_scale = 1 / sqrt(1 - pow(beta2, t));
    double eps = step->options->adam_eps, decay = step->decay;
    LM_COMPUTE(step->device,
               "g = factor * gradient;" LM_MOMENTS_FORMULA
               "w = decay * w - size * (m / (root_scale * sqrt(v) + eps));  rounded = w",
               w, rounded, gradient, factor, m, v, beta1, beta2, size, root_scale, eps, decay);
    if (resets) lm_slot_zero_moments(slot, step->device);
}

const lm_method lm_method_stable_spam_adamw = {.name = "stable_spam_adamw",
                                               .summary = "AdamW with adaptive clipping and scaling, and moment resets",
                                               .default_eps = 1e-8,
                                               .option_groups = {&lm_reset_gap_option_group, &option_group},
                                               .own_bytes = sizeof(state),
                                               .check = check,
                                               .declare = declare,
                                               .update = update};
