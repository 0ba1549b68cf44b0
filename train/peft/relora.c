#include "train/peft/relora.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/runtime/watchdog.h"
#include "kernels/random.h"
#include "train/optimizers/parts/moments.h"

static const lm_tensor *moment_named(const lm_slot *slot, const char *name) {
    for (const lm_state *state = slot->states; state < slot->states + slot->state_count; state++)
        if (strcmp(state->name, name) == 0 && state->tensor->dtype == LM_F32) return state->tensor;
    return NULL;
}

/* One mask serves all moments, so that no first moment survives beside a zero second one. */
static void prune_at_random(const lm_slot *slot, lm_device *device, double share, lm_tensor draws, uint64_t key) {
    lm_tensor m = *moment_named(slot, LM_FIRST_MOMENT_NAME), v = *moment_named(slot, LM_SECOND_MOMENT_NAME);
    device->fill_uniform(device, draws, key, 0, 1);
    LM_COMPUTE(device, "m = draws > share ? m : 0;  v = draws > share ? v : 0", m, v, draws, share);
    if (!moment_named(slot, LM_SLOW_MOMENT_NAME)) return;
    lm_tensor slow = *moment_named(slot, LM_SLOW_MOMENT_NAME);
    LM_COMPUTE(device, "slow = draws > share ? slow : 0", slow, draws, share);
}

/* Magnitudes are ordered as their bits are, so the one with `order` others before it is found a bit at a time. */
static float magnitude_at(const uint32_t *values, int64_t count, int64_t order) {
    uint32_t found = 0;
    for (uint32_t bit = 1u << 30; bit > 0; bit >>= 1) {
        int64_t below = 0;
        for (int64_t i = 0; i < count; i++)
            below += (values[i] & INT32_MAX) < (found | bit);
        if (below <= order) found |= bit;
    }
    float magnitude;
    memcpy(&magnitude, &found, sizeof magnitude);
    return magnitude;
}

/* This keeps what is above the `share`-quantile of the magnitudes. No value lies between an interpolated quantile and
 * the value below it. */
static void prune_smallest(lm_device *device, lm_tensor x, double share) {
    int64_t count = x.rows * x.cols;
    uint32_t *values = lm_alloc(count, sizeof *values);
    device->download(device, values, x);
    double bound = magnitude_at(values, count, (int64_t)(share * (double)(count - 1)));
    free(values);
    LM_COMPUTE(device, "x = abs(x) > bound ? x : 0", x, bound);
}

static bool is_reset(const lm_relora *relora, const lm_slot *slot) {
    lm_part_kind part = slot->parameter->part;
    return !lm_is_frozen(slot->parameter) &&
           (relora->options->relora_reset == LM_RESET_ALL || part == LM_PART_A || part == LM_PART_B);
}

static bool prunes(const lm_peft_options *o) {
    return o->optimizer_random_pruning > 0 || o->optimizer_magnitude_pruning > 0;
}

bool lm_relora_needs_whole_tensors(const lm_peft_options *o) {
    return lm_peft_model_of(o)->cycle == LM_MERGES && prunes(o) && o->relora_reset == LM_RESET_ALL;
}

static lm_status declare_pruning(lm_relora *relora, const lm_optimizer *optimizer, lm_error *err) {
    bool random = relora->options->optimizer_random_pruning > 0;
    int count = optimizer->model->parameters.count;
    if (random) relora->draws = lm_alloc(count, sizeof *relora->draws);
    for (int i = 0; i < count; i++) {
        const lm_slot *whole = &optimizer->whole_slots[i];
        if (!is_reset(relora, whole)) continue;
        const lm_tensor *moment = moment_named(whole, LM_FIRST_MOMENT_NAME);
        if (!moment || !moment_named(whole, LM_SECOND_MOMENT_NAME) || optimizer->method->quantizes_moments)
            return lm_refuse(err,
                             "--optimizer_%s_pruning: it needs Adam's two moments in fp32, which %s does not keep; "
                             "leave it out, and the reset zeroes the state",
                             random ? "random" : "magnitude", optimizer->method->name);
        if (random && optimizer->slots[i].own)
            lm_declare_scratch(&optimizer->setup, &relora->draws[i], moment->rows, moment->cols);
        lm_optimizer_expect_rare_work(optimizer, &optimizer->slots[i]);
    }
    return LM_OK;
}

/* A layer that is dense, or whose factors are both frozen, is neither merged nor restarted. */
static bool has_cycles(const lm_linear *p) {
    return p->parts[LM_PART_B] && !(lm_is_frozen(p->parts[LM_PART_A]) && lm_is_frozen(p->parts[LM_PART_B]));
}

static lm_status check_not_frozen(const lm_relora *relora, const lm_linear *p, lm_error *err) {
    bool merges = relora->periods.merge > 0;
    const lm_parameter *changed[] = {p->parts[LM_PART_A], p->parts[LM_PART_B],
                                     merges ? p->parts[LM_PART_SCALING] : NULL};
    for (int i = 0; i < LM_COUNT_OF(changed); i++)
        if (changed[i] && lm_param_groups_settings(relora->optimizer->setup.groups, changed[i]->name).frozen == 1)
            return lm_refuse(
                err,
                "--param_group: a %s would change the frozen %s; freeze both factors of its layer, or nothing there",
                merges ? "merge" : "restart", changed[i]->name);
    return LM_OK;
}

/* B's slot does the work of a merge or a restart for its whole layer. */
static lm_status declare_layers(lm_relora *relora, const lm_optimizer *optimizer, lm_error *err) {
    const lm_model *model = optimizer->model;
    if (relora->periods.restart > 0) {
        LM_TRY(lm_lowrank_svd_check(optimizer->model, "a restart", err));
        relora->svds = lm_alloc(model->linears.count, sizeof *relora->svds);
    }
    for (int i = 0; i < model->linears.count; i++) {
        const lm_linear *p = &model->linears.list[i];
        if (!has_cycles(p)) continue;
        if (optimizer->has_evaluation_weights)
            return lm_refuse(
                err, "--optimizer %s: a %s would replace the factors that it averages; use another optimizer, or %s",
                optimizer->method->name, relora->periods.merge > 0 ? "merge" : "restart",
                relora->periods.merge > 0 ? "--peft_model lora" : "layers without restarts");
        LM_TRY(check_not_frozen(relora, p, err));
        if (relora->svds) lm_lowrank_svd_declare(&relora->svds[i], &optimizer->setup, p, p->rank);
        lm_optimizer_expect_rare_work(optimizer, &optimizer->slots[p->parts[LM_PART_B] - model->parameters.list]);
    }
    return LM_OK;
}

lm_status lm_relora_declare(lm_relora *relora, const lm_peft_options *o, const lm_optimizer *optimizer, lm_error *err) {
    *relora =
        (lm_relora){.options = o, .optimizer = optimizer, .periods = lm_peft_periods(o, optimizer->setup.schedule)};
    if (relora->periods.restart > 0 || relora->periods.merge > 0) LM_TRY(declare_layers(relora, optimizer, err));
    return relora->periods.reset > 0 && prunes(o) ? declare_pruning(relora, optimizer, err) : LM_OK;
}

void lm_relora_free(lm_relora *relora) {
    free(relora->svds);
    free(relora->draws);
    *relora = (lm_relora){0};
}

static lm_tensor weight_of(const lm_step *step, const lm_linear *p, lm_part_kind part) {
    return lm_slot_of(step, p->parts[part])->weight;
}

/* ReLoRA merges LoRA's factors here: W += scale B A. Then A is drawn anew, B = 0, and a trained scale starts again. */
static void merge(const lm_linear *p, const lm_step *step) {
    const lm_model *model = step->setup->model;
    lm_device *device = step->device;
    lm_tensor a = weight_of(step, p, LM_PART_A), b = weight_of(step, p, LM_PART_B);
    float scale = (float)p->config->scale, bound = (float)(1 / sqrt((double)a.cols));
    if (p->parts[LM_PART_SCALING]) {
        lm_tensor z = weight_of(step, p, LM_PART_SCALING);
        LM_COMPUTE(device, "b = tanh(z) * b", b, z);
        device->fill(device, z, 1);
        scale = 1;
    }
    lm_tensor w = weight_of(step, p, LM_PART_WEIGHT);
    if (lm_take_turn(step->workspace)) device->matmul(device, w, b, a, (lm_product){.alpha = scale, .beta = 1});
    lm_share(step->workspace, w);
    device->fill_uniform(device, a,
                         lm_update_key(model->seed, LM_RANDOM_NEW_FACTOR, p->parts[LM_PART_A]->name, step->update),
                         -bound, bound);
    device->fill(device, b, 0);
}

static void warn_of_high_lr(const lm_peft_options *o, const lm_schedule *schedule, int64_t step_number) {
    double next = schedule->lr * lm_schedule_factor(schedule, step_number);
    double bound = isnan(o->max_lr_after_reset) ? schedule->lr / 10 : o->max_lr_after_reset;
    if (next > bound && step_number < schedule->num_training_steps)
        lm_log("warning: the learning rate after the reset at step %" PRId64
               " is %.3g, above the %.3g of --max_lr_after_reset, and the loss may spike; use --scheduler "
               "cosine_restarts with the resets' --cycle_length",
               step_number, next, bound);
}

static void reset(const lm_relora *relora, const lm_slot *slot, const lm_step *step) {
    const lm_peft_options *o = relora->options;
    uint64_t key = lm_update_key(step->setup->model->seed, LM_RANDOM_PRUNING, slot->parameter->name, step->update);
    if (o->optimizer_random_pruning > 0) {
        prune_at_random(slot, step->device, o->optimizer_random_pruning, relora->draws[slot - step->slots], key);
    } else if (o->optimizer_magnitude_pruning > 0) {
        static const char *const names[] = {LM_FIRST_MOMENT_NAME, LM_SECOND_MOMENT_NAME, LM_SLOW_MOMENT_NAME};
        for (int i = 0; i < LM_COUNT_OF(names); i++) {
            const lm_tensor *moment = moment_named(slot, names[i]);
            if (moment) prune_smallest(step->device, *moment, o->optimizer_magnitude_pruning);
        }
    } else {
        lm_slot_zero_moments(slot, step->device);
    }
}

/* With B A = U S V^T, a restart sets B = U sqrt(S) and A = sqrt(S) V^T. */
static void restart(const lm_lowrank_svd *svd, const lm_linear *p, const lm_step *step) {
    lm_tensor a = weight_of(step, p, LM_PART_A), b = weight_of(step, p, LM_PART_B);
    if (lm_take_turn(step->workspace)) {
        lm_lowrank_svd_load(svd, step->workspace, b, a, (lm_tensor){0}, (lm_tensor){0});
        lm_lowrank_svd_split(svd, step->workspace, b, a);
    }
    lm_share(step->workspace, b);
    lm_share(step->workspace, a);
}

typedef struct {
    const lm_relora *relora;
    bool merge, reset, restart;
} events;

static void carry_out_for_slot(lm_slot *slot, lm_step *step, const void *context) {
    const events *due = context;
    const lm_linear *p = slot->parameter->part == LM_PART_B ? slot->parameter->linear : NULL;
    if (p && !has_cycles(p)) p = NULL;
    if (due->merge && p) merge(p, step);
    if (due->reset && is_reset(due->relora, slot)) reset(due->relora, slot, step);
    if (due->restart && p) restart(&due->relora->svds[p->index], p, step);
}

static void carry_out(const events *due, lm_step *step) {
    const lm_optimizer *optimizer = due->relora->optimizer;
    lm_watchdog_allow_slow_work();
    lm_range_push(optimizer->model->device, "merge and reset", -1);
    lm_optimizer_for_each(optimizer, step, LM_PHASE_CYCLES, carry_out_for_slot, due);
    if (due->restart) lm_optimizer_discard_state(optimizer, step);
    lm_range_pop(optimizer->model->device);
    if (due->reset) warn_of_high_lr(due->relora->options, step->setup->schedule, step->update);
}

static bool is_multiple(int64_t count, int64_t period) {
    return period > 0 && count > 0 && count % period == 0;
}

/* ReLoRA acts one step late, after the one that the schedule's ramp runs at a learning rate of 0. */
lm_relora_counts lm_relora_after_step(const lm_relora *relora, lm_step *step) {
    lm_periods every = relora->periods;
    int64_t k = step->update - step->setup->schedule->origin;
    events due = {relora, is_multiple(k - 1, every.merge), is_multiple(k - 1, every.reset),
                  is_multiple(k, every.restart)};
    if (due.merge || due.reset || due.restart) carry_out(&due, step);
    if (every.restart > 0) return (lm_relora_counts){k / every.restart, k / every.restart, false};
    if (every.merge == 0) return (lm_relora_counts){-1, -1, false};
    return (lm_relora_counts){(k - 1) / every.merge, every.reset > 0 ? (k - 1) / every.reset : 0, due.merge};
}
