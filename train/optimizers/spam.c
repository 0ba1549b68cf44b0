/* SPAM (Huang et al., 2025): Adam with spikes clipped against the second moment, and with moments that are reset now
 * and then. A target may keep moments for a random part of its entries, and only those move. As published, targets do
 * not decay. Its clock is the counter t, so the grace period also follows a warm start or a restart. */
#include <math.h>
#include <stdlib.h>

#include "common/base/memory.h"
#include "common/model/support.h"
#include "kernels/random.h"
#include "train/optimizers/parts/moments.h"
#include "train/optimizers/parts/reset_gap.h"

enum { GRACE_UPDATES = 20 };

static struct spam_options {
    int64_t warmup_epoch;
    double threshold, density;
} options;

#define OPTION(field, type) LM_OPTION(struct spam_options, field, type)

static const lm_option option_table[] = {
    {OPTION(warmup_epoch, LM_OPT_COUNT), "150", "updates of ramp after a reset", .shapes_result = true},
    {OPTION(threshold, LM_OPT_REAL), "5000", "clip where g^2 exceeds this times the second moment; 0 is off",
     .shapes_result = true},
    {OPTION(density, LM_OPT_REAL), "1", "the share of a matrix's entries that have moments", .min = 1e-9, .max = 1,
     .shapes_result = true},
    {NULL},
};

static const lm_option_group option_group = {"SPAM", option_table, &options};

typedef struct {
    lm_moments moments;
    lm_tensor mask;   /* the places that move, then -1; absent if all do */
    lm_tensor values; /* scratch, one for each of those */
} state;

static lm_status check(const lm_setup *setup, lm_error *err) {
    if (setup->resets_moments && options.threshold != 0)
        return lm_refuse(err, "--optimizer spam_adamw: it would clip to 0 whatever ReLoRA's reset has cleared; give "
                              "--reset_optimizer_on_relora false with no pruning, or --threshold 0");
    const lm_parameters *parameters = &setup->model->parameters;
    for (int i = 0; i < parameters->linear_count && options.density < 1; i++)
        if (parameters->linears[i].outputs * parameters->linears[i].inputs > INT32_MAX)
            return lm_refuse(err, "--density: a mask has at most %d places, and %s has more; give 1", INT32_MAX,
                             parameters->linears[i].name);
    return LM_OK;
}

static void declare(lm_slot *slot) {
    state *s = slot->own;
    bool masked = slot->is_target && options.density < 1;
    if (masked) {
        /* A mask that is drawn entry by entry outgrows eight standard deviations once in 10^15. */
        double size = (double)(slot->weight.rows * slot->weight.cols), density = options.density;
        int64_t capacity = (int64_t)fmin(size, ceil(density * size + 8 * sqrt(density * (1 - density) * size)));
        lm_declare_state(slot, &s->mask, "mask_index", LM_I32, 1, capacity);
        lm_declare_scratch(slot->setup, &s->values, 1, capacity);
    }
    lm_moments_declare(&s->moments, slot, LM_ADAM_HUGGING_FACE, masked ? s->values : slot->weight);
}

static bool refresh_is_due(const lm_slot *slot, const lm_step *step) {
    (void)step;
    return slot->steps == 0 || lm_since_reset(slot->steps + 1) == 0;
}

static void refresh(lm_slot *slot, lm_step *step) {
    lm_tensor mask = ((const state *)slot->own)->mask;
    lm_slot_zero_moments(slot, step->device);
    if (!mask.data || step->is_dry_run) return;
    int64_t size = slot->weight.rows * slot->weight.cols;
    uint64_t key = lm_update_key(step->setup->model->seed, LM_RANDOM_SUPPORT, slot->parameter->name, step->update);
    int32_t *places = lm_alloc(mask.cols, sizeof *places);
    memset(places, -1, (size_t)mask.cols * sizeof *places);
    if (lm_since_reset(slot->steps + 1) == 0)
        lm_support_of_density(places, mask.cols, size, options.density, key);
    else
        lm_support_of_size(places, (int64_t)(options.density * (double)size), size, key);
    step->device->upload(step->device, mask, places);
    free(places);
}

static double ramp(int64_t t) {
    int64_t j = lm_since_reset(t);
    if (j == t || j >= options.warmup_epoch) return 1;
    return 1 - 0.99 * (1 + cos(M_PI * (double)j / (double)(options.warmup_epoch + 1))) / 2;
}

/* w = decay w - size D */
static void move(const lm_slot *slot, const lm_step *step, lm_tensor w, lm_tensor rounded, lm_tensor gradient,
                 double decay, double size) {
    const state *s = slot->own;
    lm_tensor m = s->moments.m, v = s->moments.v;
    double beta1 = step->options->adam_beta1, beta2 = step->options->adam_beta2, eps = step->options->adam_eps;
    double threshold = lm_since_reset(slot->steps) >= GRACE_UPDATES ? options.threshold : 0;
    LM_COMPUTE(step->device,
               "bound = sqrt(threshold * v);  g = threshold > 0 ? max(min(gradient, bound), 0 - bound) : gradient;" //
               LM_MOMENTS_FORMULA "w = decay * w - size * (m / (sqrt(v) + eps));  rounded = w",
               w, rounded, gradient, m, v, beta1, beta2, eps, threshold, decay, size);
}

static void update(lm_slot *slot, lm_step *step) {
    const state *s = slot->own;
    lm_device *device = step->device;
    lm_tensor gradient = lm_slot_gradient(slot, step);
    double h = lm_moments_advance(&s->moments, slot, step), size = h * ramp(slot->steps);
    if (!s->mask.data) {
        double decay = slot->is_target ? 1 : step->decay;
        move(slot, step, slot->weight, lm_slot_take_rounded(slot), gradient, decay, decay * size);
        return;
    }
    device->gather(device, &(lm_sparse_job){s->values, gradient, s->mask, 0}, 1);
    move(slot, step, s->values, (lm_tensor){0}, s->values, 0, size);
    device->scatter_add(device, &(lm_sparse_job){s->values, slot->weight, s->mask, 1}, 1);
}

const lm_method lm_method_spam_adamw = {.name = "spam_adamw",
                                        .summary = "AdamW with spike clipping, moment resets and sparse moments",
                                        .option_groups = {&lm_reset_gap_option_group, &option_group},
                                        .default_eps = 1e-6,
                                        .own_bytes = sizeof(state),
                                        .check = check,
                                        .split_grain = lm_any_split,
                                        .declare = declare,
                                        .refresh_is_due = refresh_is_due,
                                        .refresh = refresh,
                                        .update = update};
