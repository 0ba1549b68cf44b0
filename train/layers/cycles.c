#include "train/layers/cycles.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/runtime/watchdog.h"
#include "kernels/random.h"
#include "train/layers/pruning.h"

static bool is_reset(const lm_cycles *cycles, const lm_slot *slot) {
    lm_part_kind part = slot->parameter->part;
    return !slot->parameter->frozen &&
           (cycles->options->relora_reset == LM_RESET_ALL || part == LM_PART_A || part == LM_PART_B);
}

static bool prunes(const lm_layer_options *o) {
    return o->optimizer_random_pruning > 0 || o->optimizer_magnitude_pruning > 0;
}

bool lm_cycles_need_whole_tensors(const lm_layer_options *o) {
    return lm_peft_models[o->peft_model].cycle == LM_MERGES && prunes(o) && o->relora_reset == LM_RESET_ALL;
}

static lm_status declare_pruning(lm_cycles *cycles, const lm_optimizer *optimizer, lm_error *err) {
    bool random = cycles->options->optimizer_random_pruning > 0;
    int count = optimizer->model->parameters.count;
    if (random) cycles->draws = lm_alloc(count, sizeof *cycles->draws);
    for (int i = 0; i < count; i++) {
        if (!is_reset(cycles, &optimizer->whole_slots[i])) continue;
        const lm_tensor *moment = lm_prunable_moment(&optimizer->whole_slots[i]);
        if (!moment || optimizer->method->quantizes_moments)
            return lm_refuse(err,
                             "--optimizer_%s_pruning: it needs Adam's two moments in fp32, which %s does not keep; "
                             "leave it out, and the reset zeroes the state",
                             random ? "random" : "magnitude", optimizer->method->name);
        if (random && optimizer->slots[i].own)
            lm_declare_scratch(&optimizer->setup, &cycles->draws[i], moment->rows, moment->cols);
        lm_optimizer_expect_rare_work(optimizer, &optimizer->slots[i]);
    }
    return LM_OK;
}

/* B's slot does the work of a merge or a restart for its whole projection. */
static lm_status declare_projections(lm_cycles *cycles, const lm_optimizer *optimizer, lm_error *err) {
    const lm_parameters *parameters = &optimizer->model->parameters;
    if (cycles->periods.restart > 0) {
        LM_TRY(lm_lowrank_svd_check(optimizer->model, "a restart", err));
        cycles->frames = lm_alloc(parameters->linear_count, sizeof *cycles->frames);
    }
    for (int i = 0; i < parameters->linear_count; i++) {
        const lm_linear *p = &parameters->linears[i];
        if (cycles->frames) lm_lowrank_svd_declare(&cycles->frames[i], &optimizer->setup, p, p->rank);
        lm_optimizer_expect_rare_work(optimizer, &optimizer->slots[p->parts[LM_PART_B] - parameters->list]);
    }
    return LM_OK;
}

lm_status lm_cycles_declare(lm_cycles *cycles, const lm_layer_options *o, const lm_optimizer *optimizer,
                            lm_error *err) {
    *cycles =
        (lm_cycles){.options = o, .optimizer = optimizer, .periods = lm_layers_periods(o, optimizer->setup.schedule)};
    if (cycles->periods.restart > 0 || cycles->periods.merge > 0) LM_TRY(declare_projections(cycles, optimizer, err));
    return cycles->periods.reset > 0 && prunes(o) ? declare_pruning(cycles, optimizer, err) : LM_OK;
}

void lm_cycles_free(lm_cycles *cycles) {
    free(cycles->frames);
    free(cycles->draws);
    *cycles = (lm_cycles){0};
}

static lm_tensor weight_of(const lm_step *step, const lm_linear *p, lm_part_kind part) {
    return lm_slot_of(step, p->parts[part])->weight;
}

/* W += scale B A; then A is drawn anew, B = 0, and a trained scale starts again. */
static void merge(const lm_linear *p, const lm_step *step) {
    const lm_model *model = step->setup->model;
    lm_device *device = step->device;
    lm_tensor a = weight_of(step, p, LM_PART_A), b = weight_of(step, p, LM_PART_B);
    float scale = (float)model->config.linear.scale, bound = (float)(1 / sqrt((double)a.cols));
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

static void warn_of_high_rate(const lm_layer_options *o, const lm_schedule *schedule, int64_t update) {
    double next = schedule->lr * lm_schedule_factor(schedule, update);
    double bound = isnan(o->max_lr_after_reset) ? schedule->lr / 10 : o->max_lr_after_reset;
    if (next > bound && update < schedule->num_training_steps)
        lm_log("warning: the rate after the reset at update %" PRId64
               " is %.3g, above the %.3g of --max_lr_after_reset, and the loss may spike; use --scheduler "
               "cosine_restarts with the resets' --cycle_length",
               update, next, bound);
}

static void reset(const lm_cycles *cycles, const lm_slot *slot, const lm_step *step) {
    const lm_layer_options *o = cycles->options;
    uint64_t key = lm_update_key(step->setup->model->seed, LM_RANDOM_PRUNING, slot->parameter->name, step->update);
    if (o->optimizer_random_pruning > 0)
        lm_prune_at_random(slot, step->device, o->optimizer_random_pruning, cycles->draws[slot - step->slots], key);
    else if (o->optimizer_magnitude_pruning > 0)
        lm_prune_smallest(slot, step->device, o->optimizer_magnitude_pruning);
    else
        lm_slot_zero_moments(slot, step->device);
}

/* With B A = U S V^T: B = U sqrt(S) and A = sqrt(S) V^T. */
static void restart(const lm_lowrank_svd *frames, const lm_linear *p, const lm_step *step) {
    lm_tensor a = weight_of(step, p, LM_PART_A), b = weight_of(step, p, LM_PART_B);
    if (lm_take_turn(step->workspace)) {
        lm_lowrank_svd_load(frames, step->workspace, b, a, (lm_tensor){0}, (lm_tensor){0});
        lm_lowrank_svd_split(frames, step->workspace, b, a);
    }
    lm_share(step->workspace, b);
    lm_share(step->workspace, a);
}

typedef struct {
    const lm_cycles *cycles;
    bool merge, reset, restart;
} events;

static void carry_out_for_slot(lm_slot *slot, lm_step *step, const void *context) {
    const events *due = context;
    const lm_linear *p = slot->parameter->part == LM_PART_B ? slot->parameter->linear : NULL;
    if (due->merge && p) merge(p, step);
    if (due->reset && is_reset(due->cycles, slot)) reset(due->cycles, slot, step);
    if (due->restart && p) restart(&due->cycles->frames[p->index], p, step);
}

static void carry_out(const events *due, lm_step *step) {
    const lm_optimizer *optimizer = due->cycles->optimizer;
    lm_watchdog_allow_slow_work();
    lm_range_push(optimizer->model->device, "merge and reset", -1);
    lm_optimizer_for_each(optimizer, step, lm_all_units(optimizer->model), LM_PHASE_CYCLES, carry_out_for_slot, due);
    if (due->restart) lm_optimizer_discard_state(optimizer, step);
    lm_range_pop(optimizer->model->device);
    if (due->reset) warn_of_high_rate(due->cycles->options, step->setup->schedule, step->update);
}

static bool is_multiple(int64_t count, int64_t period) {
    return period > 0 && count > 0 && count % period == 0;
}

/* ReLoRA acts one update late, after the one that the schedule's ramp runs at a rate of 0. */
lm_cycle_counts lm_cycles_after_update(const lm_cycles *cycles, lm_step *step) {
    lm_periods every = cycles->periods;
    int64_t k = step->update - step->setup->schedule->origin;
    events due = {cycles, is_multiple(k - 1, every.merge), is_multiple(k - 1, every.reset),
                  is_multiple(k, every.restart)};
    if (due.merge || due.reset || due.restart) carry_out(&due, step);
    if (every.restart > 0) return (lm_cycle_counts){k / every.restart, k / every.restart, false};
    if (every.merge == 0) return (lm_cycle_counts){-1, -1, false};
    return (lm_cycle_counts){(k - 1) / every.merge, every.reset > 0 ? (k - 1) / every.reset : 0, due.merge};
}
