/* AdEMAMix (Pagliardini et al., 2024) is AdamW with a second, much slower average S of the gradient. The numerator of
 * its step is M / b1 + alpha S, and both alpha and the decay of S can be warmed up. */
#include <math.h>

#include "train/optimizers/parts/moments.h"

static struct ademamix_options {
    double ademamix_beta3, ademamix_alpha;
    int64_t ademamix_beta3_warmup, ademamix_alpha_warmup;
} options;

#define OPTION(field, type) LM_OPTION(struct ademamix_options, field, type)

static const lm_option option_table[] = {
    {OPTION(ademamix_beta3, LM_OPT_REAL), "0.9999", "the decay rate of the slow moving average of the gradient",
     .max = 0.9999999, .shapes_result = true},
    {OPTION(ademamix_alpha, LM_OPT_REAL), "2", "the weight with which the slow average is added to the first moment",
     .shapes_result = true},
    {OPTION(ademamix_beta3_warmup, LM_OPT_COUNT), "0",
     "the steps over which beta3 warms up from --adam_beta1, linearly in its half-life", .shapes_result = true},
    {OPTION(ademamix_alpha_warmup, LM_OPT_COUNT), "0", "the steps over which alpha warms up from 0",
     .shapes_result = true},
    {NULL},
};

static const lm_option_group option_group = {"AdEMAMix", option_table, &options};

typedef struct {
    lm_tensor m; /* This is absent if --adam_beta1 is 0, since the first moment is then the gradient. */
    lm_tensor v, slow;
} state;

static void declare(lm_slot *slot) {
    state *s = slot->own;
    int64_t rows = slot->weight.rows, cols = slot->weight.cols;
    if (slot->setup->options->adam_beta1 != 0) lm_declare_moment(slot, &s->m, LM_FIRST_MOMENT_NAME, LM_F32, rows, cols);
    lm_declare_moment(slot, &s->v, LM_SECOND_MOMENT_NAME, LM_F32, rows, cols);
    lm_declare_moment(slot, &s->slow, LM_SLOW_MOMENT_NAME, LM_F32, rows, cols);
}

static double warmup_progress(int64_t t, int64_t warmup) {
    return t < warmup ? (double)t / (double)warmup : 1;
}

/* The authors add 1e-8, so that a decay of 0 has a half-life too. */
static double half_life(double beta) {
    return log(0.5) / log(beta + 1e-8);
}

static double beta3_at(int64_t t, double beta1) {
    double p = warmup_progress(t, options.ademamix_beta3_warmup), beta3 = options.ademamix_beta3;
    return p < 1 ? pow(0.5, 1 / ((1 - p) * half_life(beta1) + p * half_life(beta3))) : beta3;
}

#define STEP_FORMULA                                                                                                   \
    "v = beta2 * v + (1 - beta2) * g * g;"                                                                             \
    "slow = slow + (1 - beta3) * (g - slow);"                                                                          \
    "w = decay * w - (h * m + slow_h * slow) / (root_scale * sqrt(v) + eps);"                                          \
    "rounded = w"

static void update(lm_slot *slot, lm_step *step) {
    const state *s = slot->own;
    lm_tensor w = slot->weight, rounded = lm_slot_take_rounded(slot), raw = slot->raw_gradient;
    lm_tensor m = s->m, v = s->v, slow = s->slow;
    int64_t t = ++slot->steps;
    double beta1 = step->options->adam_beta1, beta2 = step->options->adam_beta2, beta3 = beta3_at(t, beta1);
    double scale = slot->gradient_scale, eps = step->options->adam_eps, decay = step->decay;
    double h = step->lr / (1 - pow(beta1, (double)t)), root_scale = 1 / sqrt(1 - pow(beta2, (double)t));
    double slow_h = step->lr * options.ademamix_alpha * warmup_progress(t, options.ademamix_alpha_warmup);
    if (m.data)
        LM_COMPUTE(step->device, "g = scale * raw;  m = m + (1 - beta1) * (g - m);" STEP_FORMULA, w, rounded, raw, m, v,
                   slow, scale, beta1, beta2, beta3, h, slow_h, root_scale, eps, decay);
    else
        LM_COMPUTE(step->device, "g = scale * raw;  m = g;" STEP_FORMULA, w, rounded, raw, v, slow, scale, beta2, beta3,
                   h, slow_h, root_scale, eps, decay);
}

const lm_method lm_method_ademamix = {.name = "ademamix",
                                      .summary = "AdamW with a second, slow average of the gradient",
                                      .option_groups = {&option_group},
                                      .default_lr = 1e-3,
                                      .default_eps = 1e-8,
                                      .own_bytes = sizeof(state),
                                      .split_grain = lm_any_split,
                                      .declare = declare,
                                      .update = update};
