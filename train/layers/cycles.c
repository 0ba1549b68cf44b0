#include "train/layers/cycles.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "kernels/random.h"
#include "train/layers/pruning.h"

static bool is_reset(const lm_cycles *cycles, const lm_slot *slot) {
    lm_part_kind part = slot->parameter->part;
    return !slot->parameter->frozen &&
           (cycles->options->relora_reset == LM_RESET_ALL || part == LM_PART_A || part == LM_PART_B);
}

static lm_status declare_pruning(lm_cycles *cycles, const lm_optimizer *optimizer, lm_error *err) {
    bool random = cycles->options->optimizer_random_pruning > 0;
    int count = optimizer->model->parameters.count;
    if (random) cycles->draws = lm_alloc(count, sizeof *cycles->draws);
    for (int i = 0; i < count; i++) {
        if (!is_reset(cycles, &optimizer->slots[i])) continue;
        const lm_tensor *moment = lm_prunable_moment(&optimizer->slots[i]);
        if (!moment || lm_method_has_group(optimizer->method, &lm_8bit_option_group))
            return lm_refuse(err,
                             "--optimizer_%s_pruning: it needs Adam's two moments in fp32, which %s does not keep; "
                             "leave it out, and the reset zeroes the state",
                             random ? "random" : "magnitude", optimizer->method->name);
        lm_workspace_begin_user(optimizer->setup.workspace);
        if (random) lm_declare_scratch(&optimizer->setup, &cycles->draws[i], moment->rows, moment->cols);
    }
    return LM_OK;
}

static lm_status declare_restarts(lm_cycles *cycles, const lm_setup *setup, lm_error *err) {
    const lm_parameters *parameters = &setup->model->parameters;
    LM_TRY(lm_frames_check(setup->model, "a restart", err));
    cycles->frames = lm_alloc(parameters->projection_count, sizeof *cycles->frames);
    for (int i = 0; i < parameters->projection_count; i++) {
        lm_workspace_begin_user(setup->workspace);
        lm_frames_declare(&cycles->frames[i], setup, &parameters->projections[i], parameters->projections[i].rank);
    }
    return LM_OK;
}

lm_status lm_cycles_declare(lm_cycles *cycles, const lm_layer_options *o, const lm_optimizer *optimizer,
                            lm_error *err) {
    *cycles = (lm_cycles){.options = o, .periods = lm_layers_periods(o, optimizer->setup.schedule)};
    if (cycles->periods.restart > 0) return declare_restarts(cycles, &optimizer->setup, err);
    bool prunes = o->optimizer_random_pruning > 0 || o->optimizer_magnitude_pruning > 0;
    return cycles->periods.reset > 0 && prunes ? declare_pruning(cycles, optimizer, err) : LM_OK;
}

void lm_cycles_free(lm_cycles *cycles) {
    free(cycles->frames);
    free(cycles->draws);
    *cycles = (lm_cycles){0};
}

static void round_layers(const lm_model *model) {
    for (int i = 0; i < model->parameters.count; i++)
        if (model->parameters.list[i].projection) lm_model_round(model, &model->parameters.list[i]);
}

/* W += scale B A; then A is drawn anew, B = 0, and a trained scale starts again. */
static void merge(const lm_model *model, int64_t update) {
    lm_device *device = model->device;
    for (int i = 0; i < model->parameters.projection_count; i++) {
        const lm_parameter *const *parts = model->parameters.projections[i].parts;
        lm_tensor a = lm_master(model, parts[LM_PART_A]->place), b = lm_master(model, parts[LM_PART_B]->place);
        float scale = (float)model->config.layers.scale, bound = (float)(1 / sqrt((double)a.cols));
        if (parts[LM_PART_SCALING]) {
            lm_tensor z = lm_master(model, parts[LM_PART_SCALING]->place);
            LM_COMPUTE(device, "b = tanh(z) * b", b, z);
            device->fill(device, z, 1);
            scale = 1;
        }
        device->matmul(device, lm_master(model, parts[LM_PART_WEIGHT]->place), b, a,
                       (lm_product){.alpha = scale, .beta = 1});
        device->fill_uniform(
            device, a, lm_update_key(model->seed, LM_RANDOM_NEW_FACTOR, parts[LM_PART_A]->name, update), -bound, bound);
        device->fill(device, b, 0);
    }
    round_layers(model);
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

static void reset(const lm_cycles *cycles, const lm_step *step) {
    const lm_layer_options *o = cycles->options;
    const lm_model *model = step->setup->model;
    for (int i = 0; i < model->parameters.count; i++) {
        const lm_slot *slot = &step->slots[i];
        if (!is_reset(cycles, slot)) continue;
        if (o->optimizer_random_pruning > 0)
            lm_prune_at_random(slot, step->device, o->optimizer_random_pruning, cycles->draws[i],
                               lm_update_key(model->seed, LM_RANDOM_PRUNING, slot->parameter->name, step->update));
        else if (o->optimizer_magnitude_pruning > 0)
            lm_prune_smallest(slot, step->device, o->optimizer_magnitude_pruning);
        else
            lm_slot_zero_moments(slot, step->device);
    }
    warn_of_high_rate(o, step->setup->schedule, step->update);
}

/* With B A = U S V^T: B = U sqrt(S) and A = sqrt(S) V^T. All optimizer state is discarded. */
static void restart(const lm_cycles *cycles, const lm_step *step) {
    const lm_model *model = step->setup->model;
    for (int i = 0; i < model->parameters.projection_count; i++) {
        const lm_parameter *const *parts = model->parameters.projections[i].parts;
        lm_tensor a = lm_master(model, parts[LM_PART_A]->place), b = lm_master(model, parts[LM_PART_B]->place);
        if (lm_take_turn(step->workspace)) {
            lm_frames_enter(&cycles->frames[i], step->workspace, b, a, (lm_tensor){0}, (lm_tensor){0});
            lm_frames_leave(&cycles->frames[i], step->workspace, b, a);
        }
        lm_share(step->workspace, b);
        lm_share(step->workspace, a);
    }
    lm_finish_turns(step->workspace);
    round_layers(model);
    for (int i = 0; i < model->parameters.count; i++)
        lm_slot_discard_state(&step->slots[i], step->device);
}

static bool is_multiple(int64_t count, int64_t period) {
    return period > 0 && count > 0 && count % period == 0;
}

/* ReLoRA acts one update late, after the one that the schedule's ramp runs at a rate of 0. */
lm_cycle_counts lm_cycles_after_update(const lm_cycles *cycles, const lm_step *step) {
    lm_periods every = cycles->periods;
    int64_t k = step->update - step->setup->schedule->origin;
    if (is_multiple(k - 1, every.merge)) merge(step->setup->model, step->update);
    if (is_multiple(k - 1, every.reset)) reset(cycles, step);
    if (is_multiple(k, every.restart)) restart(cycles, step);
    if (every.restart > 0) return (lm_cycle_counts){k / every.restart, k / every.restart};
    if (every.merge > 0) return (lm_cycle_counts){(k - 1) / every.merge, every.reset > 0 ? (k - 1) / every.reset : 0};
    return (lm_cycle_counts){-1, -1};
}
