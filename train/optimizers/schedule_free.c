/* Schedule-Free AdamW (Defazio et al., 2024) takes RMSprop's steps at a constant learning rate on a sequence z, and
 * averages z into the evaluation weights x. Gradients are taken at the training weights y = (1 - beta1) z + beta1 x.
 *
 * Any two of the three give the third. The authors keep y and z, so their change to x and back loses bits. This file
 * keeps y and x, which can be swapped exactly, and uses z - x = (y - x) / (1 - beta1). That division would magnify the
 * rounding errors of bf16 weights tenfold in every step, so with those z - x is a state of its own. Where the gradients
 * and the state are bf16 too, y and z - x are all that is kept, and x is derived from them. */
#include <math.h>

#include "common/base/log.h"
#include "kernels/random.h"
#include "train/optimizers/parts/moments.h"

typedef struct {
    lm_tensor x, v;
    lm_tensor offset; /* This is z - x, and is absent beside fp32 weights. */
    bool derives_x;
    lm_tensor thresholds; /* [1, cols], scratch where x is derived */
} state;

static bool keeps_offset(const lm_slot *slot) {
    return slot->setup->shards->storage.without_masters;
}

static void declare(lm_slot *slot) {
    state *s = slot->own;
    lm_declare_evaluation_weight(slot, &s->x);
    s->derives_x = slot->setup->bf16_state && lm_derive_evaluation_weight(slot);
    if (s->derives_x) lm_declare_scratch(slot->setup, &s->thresholds, 1, slot->weight.cols);
    lm_declare_moment(slot, &s->v, LM_SECOND_MOMENT_NAME, LM_F32, slot->weight.rows, slot->weight.cols);
    if (keeps_offset(slot)) lm_declare_moment(slot, &s->offset, "z_offset", LM_F32, s->v.rows, s->v.cols);
}

static double schedule_factor(const lm_schedule *schedule, int64_t step_number) {
    int64_t k = step_number - schedule->origin;
    return k < schedule->warmup_steps ? (double)k / (double)schedule->warmup_steps : 1;
}

/* This returns the sum of min(1, j / warmup)^2 for j from 1 to k. */
static double sum_of_squared_factors(int64_t k, int64_t warmup) {
    double n = (double)lm_min(k, warmup), w = (double)lm_max(1, warmup);
    return n * (n + 1) * (2 * n + 1) / (6 * w * w) + ((double)k - n);
}

/* This returns the newest z's share c of the average, in which each z weighs as the square of the largest learning rate
 * so far. As in the authors' program, k counts only the steps that were taken. The slot's t steps are the last t of
 * those, so the sum of the weights needs no state. If they began under an earlier schedule, the largest learning rate
 * has been reached, and all weigh the same. */
static double share_of_average(const lm_slot *slot, const lm_step *step) {
    const lm_schedule *schedule = step->setup->schedule;
    int64_t scheduled = step->update - schedule->origin, t = slot->steps, warmup = schedule->warmup_steps;
    if (t == 1 || t > scheduled) return 1 / (double)t;
    int64_t k = lm_max(t, scheduled - step->skipped_steps); /* Some may have been skipped before the origin. */
    double factor = schedule_factor(schedule, schedule->origin + k);
    return factor * factor / (sum_of_squared_factors(k, warmup) - sum_of_squared_factors(k - t, warmup));
}

#define STEP_OF_Z                                                                                                      \
    "g = scale * raw;"                                                                                                 \
    "v = beta2 * v + (1 - beta2) * g * g;"                                                                             \
    "dz = -lr * (g / (root_scale * sqrt(v) + eps) + weight_decay * y);"

/* Rounding (1 - beta1) offset to the nearest would lose all offsets below half of y's spacing, so that y would lag
 * behind. Each column therefore adds its own part of the spacing first, which is the same in every step. */
static lm_tensor draw_thresholds(const lm_slot *slot, const lm_step *step) {
    lm_tensor thresholds = ((const state *)slot->own)->thresholds;
    uint64_t key = lm_update_key(0, LM_RANDOM_ROUNDING, slot->parameter->name, -1);
    step->device->fill_uniform(step->device, thresholds, key, -0.49F, 0.49F);
    return thresholds;
}

#define SHIFT_AT_Y "big_y = 65536 * y;  shift = thresholds * ((big_y + 0.74 / 128 * y) - big_y);"

/* Without x, every rounding error of y would stay in x = y - (1 - beta1) offset, and the errors would add up over the
 * run. So x is y minus that product rounded to y's spacing. The change of the rounded product passes to y exactly, and
 * only x's own small step is rounded stochastically, as it is where x is kept.
 *
 * fp32 has 16 bits more than bf16, so (65536 a + b) - 65536 a is b rounded to bf16's spacing at a. y must see the
 * offset as it will be stored, so the formula rounds that itself, after adding a random part of the spacing. */
static void update_without_x(const lm_slot *slot, const lm_step *step, double root_scale, double c) {
    const state *s = slot->own;
    lm_tensor y = slot->weight, raw = slot->raw_gradient, v = s->v, offset = s->offset;
    lm_tensor thresholds = draw_thresholds(slot, step);
    double beta1 = step->options->adam_beta1, beta2 = step->options->adam_beta2, eps = step->options->adam_eps;
    double scale = slot->gradient_scale, lr = step->lr, weight_decay = step->options->weight_decay;
    uint64_t key = lm_update_key(step->setup->model->seed, LM_RANDOM_ROUNDING, slot->parameter->name, step->update);
    double dither = lm_uniform(key, -1) - 0.5;
    LM_COMPUTE(step->device,
               STEP_OF_Z "ahead = offset + dz;  exact = (1 - c) * ahead;"
                         "big = 65536 * exact;  spacing = (big + 0.74 / 128 * exact) - big;"
                         "next = (big + (exact + dither * spacing)) - big;" SHIFT_AT_Y
                         "change = (big_y + ((1 - beta1) * next + shift)) - (big_y + ((1 - beta1) * offset + shift));"
                         "y = y + change + c * ahead;  offset = next",
               y, raw, v, offset, thresholds, scale, beta1, beta2, root_scale, eps, lr, weight_decay, c, dither);
}

static void derive_x(lm_slot *slot, lm_step *step) {
    const state *s = slot->own;
    lm_tensor y = slot->weight, x = s->x, offset = s->offset, thresholds = draw_thresholds(slot, step);
    double beta1 = step->options->adam_beta1;
    LM_COMPUTE(step->device, SHIFT_AT_Y "x = y - ((big_y + ((1 - beta1) * offset + shift)) - big_y)", x, y, offset,
               thresholds, beta1);
}

static void update(lm_slot *slot, lm_step *step) {
    const state *s = slot->own;
    lm_tensor y = slot->weight, rounded = lm_slot_take_rounded(slot), raw = slot->raw_gradient, x = s->x, v = s->v;
    double beta1 = step->options->adam_beta1, beta2 = step->options->adam_beta2, eps = step->options->adam_eps;
    double scale = slot->gradient_scale, lr = step->lr, weight_decay = step->options->weight_decay;
    double root_scale = 1 / sqrt(1 - pow(beta2, (double)++slot->steps));
    double c = share_of_average(slot, step);
    lm_tensor offset = s->offset;
    if (s->derives_x)
        update_without_x(slot, step, root_scale, c);
    else if (keeps_offset(slot))
        LM_COMPUTE(step->device,
                   STEP_OF_Z "ahead = offset + dz;  x = x + c * ahead;  offset = (1 - c) * ahead;"
                             "y = x + (1 - beta1) * offset",
                   y, raw, x, v, offset, scale, beta1, beta2, root_scale, eps, lr, weight_decay, c);
    else
        LM_COMPUTE(step->device,
                   STEP_OF_Z "dx = c / (1 - beta1) * (y - x) + c * dz;  x = x + dx;"
                             "y = y + ((1 - beta1) * dz + beta1 * dx);  rounded = y",
                   y, rounded, raw, x, v, scale, beta1, beta2, root_scale, eps, lr, weight_decay, c);
}

static void log_notices(const lm_setup *setup) {
    (void)setup;
    lm_log("the learning rate stays at --lr after --warmup_steps, whatever --scheduler says; evaluations, samples and "
           "checkpoints have the averaged weights");
}

const lm_method lm_method_schedule_free_adamw = {.name = "schedule_free_adamw",
                                                 .summary = "AdamW with averaged weights in place of a decay of --lr",
                                                 .default_lr = 2.5e-3,
                                                 .default_eps = 1e-8,
                                                 .own_bytes = sizeof(state),
                                                 .split_grain = lm_any_split,
                                                 .schedule_factor = schedule_factor,
                                                 .log_notices = log_notices,
                                                 .declare = declare,
                                                 .update = update,
                                                 .derive_evaluation_weight = derive_x};
