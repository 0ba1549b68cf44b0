/* SPAM and Stable-SPAM (both Huang et al., 2025) are forms of Adam that damp spikes in the gradient, and reset the
 * moments every --update_gap steps. */
#include <math.h>
#include <stdlib.h>

#include "common/base/memory.h"
#include "common/model/core/sparse_mask.h"
#include "kernels/random.h"
#include "train/optimizers/parts/moments.h"

static struct gap_options { int64_t update_gap; } gap;

static const lm_option gap_table[] = {
    {LM_OPTION(struct gap_options, update_gap, LM_OPT_COUNT), "500", "steps between resets of the moments; 0 is never",
     .shapes_result = true},
    {NULL},
};

static const lm_option_group gap_group = {"SPAM and Stable-SPAM", gap_table, &gap};

/* This returns the steps since the last reset of the moments, which is 0 at a reset. */
static int64_t since_reset(int64_t step_number) {
    return gap.update_gap > 0 ? step_number % gap.update_gap : step_number;
}

/* SPAM clips spikes against the second moment. A target may keep moments for a random part of its entries, and only
 * those move. As published, targets do not decay. SPAM's clock is the counter t, so its grace period, in which nothing
 * is clipped, also follows a warm start or a restart. */

enum { GRACE_STEPS = 20 };

static struct spam_options {
    int64_t warmup_epoch;
    double threshold, density;
} spam;

#define SPAM_OPTION(field, type) LM_OPTION(struct spam_options, field, type)

static const lm_option spam_table[] = {
    {SPAM_OPTION(warmup_epoch, LM_OPT_COUNT), "150", "the steps of learning rate warm-up after each reset",
     .shapes_result = true},
    {SPAM_OPTION(threshold, LM_OPT_REAL), "5000",
     "clip a gradient entry as a spike if its square exceeds this many times its second moment; 0 is off",
     .shapes_result = true},
    {SPAM_OPTION(density, LM_OPT_REAL), "1", "the fraction of each matrix's entries for which moments are kept",
     .min = 1e-9, .max = 1, .shapes_result = true},
    {NULL},
};

static const lm_option_group spam_group = {"SPAM", spam_table, &spam};

typedef struct {
    lm_moments moments;
    lm_tensor mask;   /* It names the entries that move, and is absent if all do. */
    lm_tensor values; /* This scratch has an entry for each that the mask can name. */
    bool is_bit_mask;
} spam_state;

static lm_status spam_check(const lm_setup *setup, lm_error *err) {
    if (setup->resets_moments && spam.threshold != 0)
        return lm_refuse(err, "--optimizer spam_adamw: it would clip to 0 whatever ReLoRA's reset has cleared; give "
                              "--reset_optimizer_on_relora false with no pruning, or --threshold 0");
    const lm_parameters *parameters = &setup->model->parameters;
    for (const lm_parameter *p = parameters->list; p < parameters->list + parameters->count && spam.density < 1; p++)
        if (p->is_target && p->region.rows * p->region.cols > INT32_MAX)
            return lm_refuse(err, "--density: a mask has at most %d entries, and %s has more; give 1", INT32_MAX,
                             p->linear ? p->linear->name : p->name);
    return LM_OK;
}

static void spam_declare(lm_slot *slot) {
    spam_state *s = slot->own;
    bool masked = slot->is_target && spam.density < 1;
    if (masked) {
        /* A mask that is drawn entry by entry outgrows eight standard deviations once in 10^15. */
        double size = (double)(slot->weight.rows * slot->weight.cols), density = spam.density;
        int64_t capacity = (int64_t)fmin(size, ceil(density * size + 8 * sqrt(density * (1 - density) * size)));
        s->is_bit_mask = lm_declare_mask(slot, &s->mask, "mask_index", capacity);
        lm_declare_scratch(slot->setup, &s->values, 1, capacity);
    }
    lm_moments_declare(&s->moments, slot, LM_ADAM_HUGGING_FACE, masked ? s->values : slot->weight);
}

static bool spam_refresh_is_due(const lm_slot *slot, const lm_step *step) {
    (void)step;
    return slot->steps == 0 || since_reset(slot->steps + 1) == 0;
}

static void upload_mask(const spam_state *s, lm_device *device, const int32_t *indices) {
    int32_t *words = s->is_bit_mask ? lm_alloc(s->mask.cols, sizeof *words) : NULL;
    if (words) lm_bit_mask_add(words, s->mask.cols, indices, s->values.cols);
    device->upload(device, s->mask, words ? words : indices);
    free(words);
}

static void spam_refresh(lm_slot *slot, lm_step *step) {
    const spam_state *s = slot->own;
    lm_slot_zero_moments(slot, step->device);
    if (!s->mask.data || step->is_dry_run) return;
    int64_t size = slot->weight.rows * slot->weight.cols, capacity = s->values.cols;
    uint64_t key = lm_update_key(step->setup->model->seed, LM_RANDOM_SUPPORT, slot->parameter->name, step->update);
    int32_t *indices = lm_alloc(capacity, sizeof *indices);
    memset(indices, -1, (size_t)capacity * sizeof *indices);
    if (since_reset(slot->steps + 1) == 0)
        lm_sparse_mask_of_density(indices, capacity, size, spam.density, key);
    else
        lm_sparse_mask_of_count(indices, (int64_t)(spam.density * (double)size), size, key);
    upload_mask(s, step->device, indices);
    free(indices);
}

static double warmup_factor(int64_t t) {
    int64_t j = since_reset(t);
    if (j == t || j >= spam.warmup_epoch) return 1;
    return 1 - 0.99 * (1 + cos(M_PI * (double)j / (double)(spam.warmup_epoch + 1))) / 2;
}

/* This clips the gradient, updates the moments, and sets w = decay w - size D. */
static void move(const lm_slot *slot, const lm_step *step, lm_tensor w, lm_tensor rounded, lm_tensor gradient,
                 double decay, double size) {
    const spam_state *s = slot->own;
    lm_tensor m = s->moments.m, v = s->moments.v;
    double beta1 = step->options->adam_beta1, beta2 = step->options->adam_beta2, eps = step->options->adam_eps;
    double threshold = since_reset(slot->steps) >= GRACE_STEPS ? spam.threshold : 0;
    LM_COMPUTE(step->device,
               "bound = sqrt(threshold * v);  g = threshold > 0 ? max(min(gradient, bound), 0 - bound) : gradient;" //
               LM_MOMENTS_FORMULA "w = decay * w - size * (m / (sqrt(v) + eps));  rounded = w",
               w, rounded, gradient, m, v, beta1, beta2, eps, threshold, decay, size);
}

static void spam_update(lm_slot *slot, lm_step *step) {
    const spam_state *s = slot->own;
    lm_device *device = step->device;
    lm_tensor gradient = lm_slot_gradient(slot, step);
    double h = lm_moments_advance(&s->moments, slot, step), size = h * warmup_factor(slot->steps);
    if (!s->mask.data) {
        double decay = slot->is_target ? 1 : step->decay;
        move(slot, step, slot->weight, lm_slot_take_rounded(slot), gradient, decay, decay * size);
        return;
    }
    if (s->is_bit_mask) device->fill(device, s->values, 0);
    device->gather(device, &(lm_sparse_job){s->values, gradient, s->mask, 0, s->is_bit_mask}, 1);
    move(slot, step, s->values, (lm_tensor){0}, s->values, 0, size);
    device->scatter_add(device, &(lm_sparse_job){s->values, slot->weight, s->mask, 1, s->is_bit_mask}, 1);
}

const lm_method lm_method_spam_adamw = {.name = "spam_adamw",
                                        .summary = "AdamW with spike clipping, moment resets and sparse moments",
                                        .option_groups = {&gap_group, &spam_group},
                                        .default_eps = 1e-6,
                                        .own_bytes = sizeof(spam_state),
                                        .check = spam_check,
                                        .split_grain = lm_any_split,
                                        .declare = spam_declare,
                                        .refresh_is_due = spam_refresh_is_due,
                                        .refresh = spam_refresh,
                                        .update = spam_update};

/* Stable-SPAM clips each gradient against the average of its largest entry, and scales it by the average of its norm,
 * before Adam's step. It resets the moments in the order of the published program. */

static struct stable_spam_options {
    double gamma1, gamma2, gamma3, eta;
    int64_t total_T;
} stable_spam;

#define STABLE_SPAM_OPTION(field, type) LM_OPTION(struct stable_spam_options, field, type)
#define FRACTION .max = 1, .shapes_result = true

static const lm_option stable_spam_table[] = {
    {STABLE_SPAM_OPTION(gamma1, LM_OPT_REAL), "0.85",
     "the decay rate of the moving average of the gradient's norm; -1 uses --adam_beta1", .min = -1, FRACTION},
    {STABLE_SPAM_OPTION(gamma2, LM_OPT_REAL), "0.999",
     "the decay rate of the moving average of the gradient's squared norm", FRACTION},
    {STABLE_SPAM_OPTION(gamma3, LM_OPT_REAL), "0.999",
     "the decay rate of the moving average of the gradient's largest entry", FRACTION},
    {STABLE_SPAM_OPTION(total_T, LM_OPT_COUNT), "20000", "the steps over which beta1 and gamma1 fall along a cosine",
     .max = 1e12, .shapes_result = true},
    {STABLE_SPAM_OPTION(eta, LM_OPT_REAL), "0.5", "the fraction of their initial values to which beta1 and gamma1 fall",
     FRACTION},
    {NULL},
};

static const lm_option_group stable_spam_group = {"Stable-SPAM", stable_spam_table, &stable_spam};

typedef struct {
    lm_moments moments;
    lm_tensor mean_largest, mean_norm, mean_square_norm;
    lm_tensor summary, bound; /* These are scratch. */
} stable_spam_state;

static lm_status stable_spam_check(const lm_setup *setup, lm_error *err) {
    (void)setup;
    const double gammas[] = {stable_spam.gamma1 == -1 ? 0 : stable_spam.gamma1, stable_spam.gamma2, stable_spam.gamma3};
    for (int i = 0; i < 3; i++)
        if (gammas[i] < 0 || gammas[i] >= 1)
            return lm_refuse(err, "--gamma%d: %g is no decay rate; give at least 0 and less than 1", i + 1, gammas[i]);
    return LM_OK;
}

static void stable_spam_declare(lm_slot *slot) {
    stable_spam_state *s = slot->own;
    lm_moments_declare(&s->moments, slot, LM_ADAM_TORCH, slot->weight);
    lm_declare_state(slot, &s->mean_largest, "mean_largest", LM_F32, 1, 1);
    lm_declare_state(slot, &s->mean_norm, "mean_norm", LM_F32, 1, 1);
    lm_declare_state(slot, &s->mean_square_norm, "mean_square_norm", LM_F32, 1, 1);
    lm_declare_scratch(slot->setup, &s->summary, 1, 1);
    lm_declare_scratch(slot->setup, &s->bound, 1, 1);
}

static void clip(const stable_spam_state *s, lm_device *device, lm_tensor g, double t) {
    lm_tensor mean = s->mean_largest, largest = s->summary, bound = s->bound;
    double gamma = stable_spam.gamma3, correction = 1 - pow(gamma, t);
    device->summarize(device, largest, g, LM_LARGEST_MAGNITUDE);
    LM_COMPUTE(device, "mean = gamma * mean + (1 - gamma) * largest;  bound = mean / correction", mean, bound, largest,
               gamma, correction);
    LM_COMPUTE(device, "g = abs(g) > bound ? g / largest * bound : g", g, largest, bound);
}

/* This returns the [1, 1] factor that brings g to its new norm. */
static lm_tensor rescale(const stable_spam_state *s, const lm_step *step, lm_tensor g, double t, double sigma) {
    lm_tensor p = s->mean_norm, q = s->mean_square_norm, norm = s->summary, factor = s->bound;
    double gamma1 = sigma * (stable_spam.gamma1 == -1 ? step->options->adam_beta1 : stable_spam.gamma1);
    double gamma2 = stable_spam.gamma2, c1 = 1 - pow(gamma1, t), c2 = 1 - pow(gamma2, t), eps = step->options->adam_eps;
    step->device->summarize(step->device, norm, g, LM_NORM);
    LM_COMPUTE(step->device,
               "p = gamma1 * p + (1 - gamma1) * norm;  q = gamma2 * q + (1 - gamma2) * norm * norm;"
               "factor = p / c1 / (sqrt(q / c2) + eps) / max(norm, 1e-30)",
               p, q, factor, norm, gamma1, gamma2, c1, c2, eps);
    return factor;
}

static void stable_spam_update(lm_slot *slot, lm_step *step) {
    const stable_spam_state *s = slot->own;
    lm_tensor w = slot->weight, rounded = lm_slot_take_rounded(slot), gradient = lm_slot_gradient(slot, step);
    double angle = M_PI * (double)step->update / (double)(stable_spam.total_T + 1);
    double sigma = stable_spam.eta + (1 - stable_spam.eta) * (1 + cos(angle)) / 2;
    clip(s, step->device, gradient, (double)++slot->steps);
    lm_tensor factor = rescale(s, step, gradient, (double)slot->steps, sigma), m = s->moments.m, v = s->moments.v;

    bool resets = since_reset(step->update) == 0;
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
                                               .option_groups = {&gap_group, &stable_spam_group},
                                               .own_bytes = sizeof(stable_spam_state),
                                               .check = stable_spam_check,
                                               .declare = stable_spam_declare,
                                               .update = stable_spam_update};
