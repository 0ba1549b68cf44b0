#include "train/step/schedule.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "common/base/log.h"

enum { LINEAR, COSINE, RESTARTS, QUICK_RECOVERY, WSD, FLOOR, NANOGPT, LORO, CONSTANT, SCHEDULERS };

static const char *const names[SCHEDULERS + 1] = {
    [LINEAR] = "linear",
    [COSINE] = "cosine",
    [RESTARTS] = "cosine_restarts",
    [QUICK_RECOVERY] = "cosine_quick_recovery",
    [WSD] = "wsd",
    [FLOOR] = "cosine_floor",
    [NANOGPT] = "cosine_nanogpt",
    [LORO] = "cosine_loro",
    [CONSTANT] = "constant",
};

#define OPTION(field, type) LM_OPTION(lm_schedule, field, type)
#define STEPS .max = 1e12, .shapes_result = true

const lm_option lm_schedule_option_table[] = {
    {OPTION(num_training_steps, LM_OPT_COUNT), "10000", "the number of optimizer steps in the run", .min = 1, STEPS},
    {OPTION(num_extra_training_steps, LM_OPT_COUNT), "0",
     "steps to add after the schedule has ended, at its last learning rate", STEPS},
    {OPTION(lr, LM_OPT_REAL), "1e-4", "the peak learning rate; some optimizers have their own default",
     .shapes_result = true},
    {OPTION(scheduler, LM_OPT_CHOICE), "cosine", "the learning rate schedule", .choices = names, .shapes_result = true},
    {OPTION(warmup_steps, LM_OPT_COUNT), "1000", "the steps over which the learning rate rises linearly to --lr",
     STEPS},
    {OPTION(min_lr_ratio, LM_OPT_REAL), "0.1", "the final learning rate, as a fraction of --lr", .max = 1,
     .shapes_result = true},
    {OPTION(cycle_length, LM_OPT_COUNT), NULL,
     "the steps in one cycle of the schedule. If it is unset or does not divide --num_training_steps, the run is one "
     "cycle",
     STEPS},
    {OPTION(restart_warmup_steps, LM_OPT_COUNT), "100", "cosine_restarts: warm-up steps in each cycle", STEPS},
    {OPTION(adjust_step, LM_OPT_COUNT), "0",
     "cosine_restarts: after the first warm-up, move the schedule forward by this many steps", STEPS},
    {OPTION(recovery_steps, LM_OPT_COUNT), "10", "cosine_quick_recovery: warm-up steps in each cycle", STEPS},
    {OPTION(cooldown, LM_OPT_COUNT), "0", "wsd: the steps of the final linear decay", STEPS},
    {OPTION(lr_decay_iters, LM_OPT_COUNT), NULL,
     "cosine_nanogpt: the step at which the decay ends; the default is the last step", .min = 1, STEPS},
    {OPTION(loro_period, LM_OPT_COUNT), NULL,
     "the steps between LORO's exact updates, and between the warm-ups of cosine_loro; the default is --cycle_length",
     .min = 1, STEPS},
    {OPTION(lr_adjust_steps, LM_OPT_COUNT), NULL,
     "cosine_loro: after the first warm-up, move the schedule forward by this many steps; the default is minus "
     "--warmup_steps",
     .min = -1e12, STEPS},
    {NULL},
};

static double ratio(int64_t numerator, int64_t denominator) {
    return (double)numerator / (double)(denominator > 1 ? denominator : 1);
}

static int64_t modulo(int64_t a, int64_t b) {
    return (a % b + b) % b;
}

/* Step k has the learning rate lr * f(s), where s = k - 1. In the formulas of this file, N is num_training_steps, w is
 * warmup_steps, m is min_lr_ratio, and C is cycle_length, or N if that is unset or does not divide N. After
 * --reset_schedule, or when LoRA layers are put on a continued run, s and N count from that step. Unless a formula says
 * otherwise, f = s / w while s < w. Two curves are shared:
 *
 *     c(p) = m + (1 - m) (1 + cos(pi p)) / 2        d(s) = c((s - w) / (N - w)) */
static double cosine_at(const lm_schedule *o, double progress) {
    return o->min_lr_ratio + (1 - o->min_lr_ratio) * (1 + cos(M_PI * progress)) / 2;
}

static double progress_at(const lm_schedule *o, int64_t s) {
    return ratio(s - o->warmup_steps, o->num_training_steps - o->warmup_steps);
}

static double decay_at(const lm_schedule *o, int64_t s) {
    return cosine_at(o, progress_at(o, s));
}

static double warmup_or(const lm_schedule *o, int64_t s, double afterwards) {
    return s < o->warmup_steps ? ratio(s, o->warmup_steps) : afterwards;
}

/* What a warm start leaves need not be whole cycles, and ReLoRA's resets still need their ramps. */
static int64_t cycle(const lm_schedule *o) {
    if (o->cycle_length <= 0) return o->num_training_steps;
    bool holds = o->num_training_steps % o->cycle_length == 0 || (o->scheduler == RESTARTS && o->origin > 0);
    return holds ? o->cycle_length : o->num_training_steps;
}

int64_t lm_schedule_loro_period(const lm_schedule *schedule) {
    return schedule->loro_period != LM_UNSET ? schedule->loro_period : schedule->cycle_length;
}

static double constant(const lm_schedule *o, int64_t s) {
    return warmup_or(o, s, 1);
}

static double linear(const lm_schedule *o, int64_t s) {
    return warmup_or(o, s, fmax(0, ratio(o->num_training_steps - s, o->num_training_steps - o->warmup_steps)));
}

/* With j = s mod C, f = j / w while j < w, and then c((j - w) / (C - w)). A later cycle's first two steps use 1e-7. */
static double cosine(const lm_schedule *o, int64_t s) {
    int64_t j = s % cycle(o), w = o->warmup_steps;
    if (j >= w) return cosine_at(o, ratio(j - w, cycle(o) - w));
    return s >= cycle(o) && j < 2 ? 1e-7 : ratio(j, w);
}

/* With x = s + adjust_step, j = x mod C and R = restart_warmup_steps, f = (j / R) d(x - j + R) if j < R and s >= C.
 * Otherwise f = d(x). */
static double restarts(const lm_schedule *o, int64_t s) {
    int64_t shifted = s + o->adjust_step, j = shifted % cycle(o), ramp = o->restart_warmup_steps;
    bool in_ramp = j < ramp && s >= cycle(o);
    return warmup_or(o, s, in_ramp ? ratio(j, ramp) * decay_at(o, shifted - j + ramp) : decay_at(o, shifted));
}

/* Let b(s) be d(s) with the warm-up, j = s mod period and R = recovery_steps. While j < R, in the first cycle too,
 * f = b(s - j + R) (0.001 + 0.999 j / (R - 1)). Otherwise f = b(s). */
static double recovering(const lm_schedule *o, int64_t s, int64_t period) {
    int64_t j = s % period, ramp = o->recovery_steps;
    if (j >= ramp) return warmup_or(o, s, decay_at(o, s));
    int64_t end = s - j + ramp;
    return warmup_or(o, end, decay_at(o, end)) * (ramp == 1 ? 1 : 0.001 + 0.999 * ratio(j, ramp - 1));
}

static double quick_recovery(const lm_schedule *o, int64_t s) {
    return o->cycle_length == 0 ? warmup_or(o, s, decay_at(o, s)) : recovering(o, s, cycle(o));
}

static double warmup_stable_decay(const lm_schedule *o, int64_t s) {
    int64_t start = o->num_training_steps - o->cooldown;
    if (start < o->warmup_steps) start = o->warmup_steps;
    bool stable = o->cooldown == 0 || s < start;
    return warmup_or(o, s, stable ? 1 : 1 - (1 - o->min_lr_ratio) * fmin(1, ratio(s - start, o->cooldown)));
}

static double floored(const lm_schedule *o, int64_t s) {
    return warmup_or(o, s, fmax(o->min_lr_ratio, (1 + cos(M_PI * fmin(1, progress_at(o, s)))) / 2));
}

/* While s < w, f = (s + 1) / (w + 1). Then f = d(s), with lr_decay_iters in place of N, and beyond that f = m. */
static double nanogpt(const lm_schedule *o, int64_t s) {
    int64_t w = o->warmup_steps, end = o->lr_decay_iters == LM_UNSET ? o->num_training_steps : o->lr_decay_iters;
    return s < w ? ratio(s + 1, w + 1) : cosine_at(o, s > end ? 1 : ratio(s - w, end - w));
}

/* With a = lr_adjust_steps, x = s + a and g(x) = d(x). While s < w, x = s instead, and g rises linearly from m towards
 * (1 + cos(pi a / (N - w))) / 2. With K = loro_period and j = x mod K, f = 1e-6 + (j / 5) (g(x - j) - 1e-6) if j < 5
 * and x >= K. Otherwise f = g(x). */
static double loro(const lm_schedule *o, int64_t s) {
    enum { RAMP = 5 };
    const double lowest = 1e-6;
    int64_t w = o->warmup_steps, shift = o->lr_adjust_steps == LM_UNSET ? -w : o->lr_adjust_steps;
    int64_t x = s < w ? s : s + shift, j = modulo(x, lm_schedule_loro_period(o));
    bool in_ramp = j < RAMP && x >= lm_schedule_loro_period(o);
    if (in_ramp) x -= j;
    double peak = (1 + cos(M_PI * ratio(shift, o->num_training_steps - w))) / 2;
    double g = s < w ? o->min_lr_ratio + (peak - o->min_lr_ratio) * ratio(x, w) : decay_at(o, x);
    return in_ramp ? lowest + ratio(j, RAMP) * (g - lowest) : g;
}

static lm_schedule from_origin(const lm_schedule *schedule) {
    lm_schedule rest = *schedule;
    rest.num_training_steps -= schedule->origin;
    return rest;
}

double lm_schedule_factor(const lm_schedule *schedule, int64_t s) {
    static double (*const formulas[SCHEDULERS])(const lm_schedule *, int64_t) = {
        [LINEAR] = linear,           [COSINE] = cosine, [RESTARTS] = restarts, [QUICK_RECOVERY] = quick_recovery,
        [WSD] = warmup_stable_decay, [FLOOR] = floored, [NANOGPT] = nanogpt,   [LORO] = loro,
        [CONSTANT] = constant,
    };
    lm_schedule o = from_origin(schedule);
    s -= o.origin;
    if (o.num_extra_training_steps > 0 && s >= o.num_training_steps) s = o.num_training_steps - 1;
    bool restarted = o.restart_period > 0 && s >= o.restart_period;
    return restarted ? recovering(&o, s, o.restart_period) : formulas[o.scheduler](&o, s);
}

const char *lm_schedule_decay_name(const lm_schedule *schedule, int64_t s) {
    if (schedule->restart_period > 0 && s - schedule->origin >= schedule->restart_period)
        return "the learning rate's decay after the layers' first restart";
    return schedule->scheduler == WSD ? "the cooldown" : "the learning rate's decay under --scheduler";
}

void lm_schedule_log_notices(const lm_schedule *schedule, bool uses_cycle_length, const char *method_option) {
    lm_schedule o = from_origin(schedule);
    int is = o.scheduler;
    bool cycling = is == COSINE || is == RESTARTS || is == QUICK_RECOVERY, restarting = o.restart_period > 0;
    lm_option_use uses[] = {
        {"min_lr_ratio", (is != LINEAR && is != CONSTANT) || restarting},
        {"cycle_length", cycling || is == LORO || uses_cycle_length},
        {"restart_warmup_steps", is == RESTARTS},
        {"adjust_step", is == RESTARTS},
        {"recovery_steps", is == QUICK_RECOVERY || restarting},
        {"cooldown", is == WSD},
        {"lr_decay_iters", is == NANOGPT},
        {"loro_period", is == LORO},
        {"lr_adjust_steps", is == LORO},
        {NULL},
    };
    for (lm_option_use *use = uses; method_option && use->name; use++)
        if (strcmp(use->name, method_option) == 0) use->is_used = true;
    lm_options_log_unused(lm_schedule_option_table, &o, uses, "scheduler", names[is]);
    if (cycling && !restarting && o.cycle_length > 0 && cycle(&o) != o.cycle_length)
        lm_log("--cycle_length does not divide the schedule's %" PRId64 " steps, so it has one cycle",
               o.num_training_steps);
    if (o.warmup_steps >= o.num_training_steps)
        lm_log("--warmup_steps is %" PRId64 ", so the run ends before its learning rate reaches --lr", o.warmup_steps);
}

lm_status lm_schedule_check(const lm_schedule *schedule, lm_error *err) {
    const lm_schedule rest = from_origin(schedule), *o = &rest;
    bool leaves_warmup = o->warmup_steps < o->num_training_steps;
    if (o->scheduler == RESTARTS && leaves_warmup && o->adjust_step + o->warmup_steps > cycle(o))
        return lm_refuse(err,
                         "--scheduler cosine_restarts: --warmup_steps plus --adjust_step is %" PRId64
                         ", more than the cycle of %" PRId64 "; lower them",
                         o->adjust_step + o->warmup_steps, cycle(o));
    if (o->scheduler == LORO && lm_schedule_loro_period(o) <= 0)
        return lm_refuse(err, "--scheduler cosine_loro: it has no period; give --loro_period");
    return LM_OK;
}
