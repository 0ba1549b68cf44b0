#include "train/step/optimizer.h"

#include <math.h>

#include "common/base/log.h"
#include "train/step/early_projection.h"

bool lm_optimizer_open_next(lm_open_slots *open, const lm_optimizer *optimizer, lm_step *step, lm_interval units) {
    lm_slot **slot = open->end ? open->end : optimizer->held, **last = optimizer->held + optimizer->held_count;
    lm_run_queued(step->workspace);
    for (lm_slot **done = open->first; done != open->end; done++)
        lm_slot_close(*done, step);
    while (slot < last && (*slot)->parameter->place.unit < units.first)
        slot++;
    for (open->first = slot; slot < last && (*slot)->parameter->place.unit < units.first + units.count; slot++) {
        const lm_parameter *p = (*slot)->parameter;
        if (slot > open->first && (*slot)->takes_over_copies) break;
        if (!p->frozen) lm_slot_of(step, p);
    }
    open->end = slot;
    return open->end > open->first;
}

static bool refresh_is_due(const lm_optimizer *optimizer, const lm_slot *slot, const lm_step *step) {
    return optimizer->method->refresh && !slot->parameter->frozen && optimizer->method->refresh_is_due(slot, step);
}

static bool any_refresh_is_due(const lm_optimizer *optimizer, lm_open_slots slots, const lm_step *step) {
    for (lm_slot **slot = slots.first; slot < slots.end; slot++)
        if (refresh_is_due(optimizer, *slot, step)) return true;
    return false;
}

/* Under sharding, only the owners know. */
static double largest_of_all(const lm_model *model, double value) {
    if (model->storage.sharding != LM_SHARD_NONE)
        lm_ranks_reduce(model->device->ranks, &value, 1, LM_F64, LM_REDUCE_MAX);
    return value;
}

lm_step lm_optimizer_begin(lm_optimizer *optimizer, int64_t update) {
    lm_model *model = optimizer->model;
    const lm_schedule *schedule = optimizer->setup.schedule;
    double factor = lm_schedule_factor(schedule, update - 1);
    lm_step step = {.device = model->device,
                    .options = &optimizer->options,
                    .setup = &optimizer->setup,
                    .workspace = &optimizer->workspace,
                    .slots = optimizer->slots,
                    .update = update,
                    .schedule_factor = factor,
                    .lr = schedule->lr * factor,
                    .decay = 1 - schedule->lr * factor * optimizer->options.weight_decay};
    lm_open_slots all = {optimizer->held, optimizer->held + optimizer->held_count};
    step.refreshes = optimizer->method->refresh && largest_of_all(model, any_refresh_is_due(optimizer, all, &step)) > 0;
    lm_model_expect_refresh(model, step.refreshes);
    return step;
}

double lm_optimizer_gradient_scale(const lm_optimizer *optimizer, double gradient_norm, double loss_scale) {
    double bound = optimizer->options.grad_clipping;
    return (bound > 0 ? fmin(1, bound / (gradient_norm + 1e-6)) : 1) / loss_scale;
}

static void timed_refresh(const lm_optimizer *optimizer, lm_open_slots open, lm_step *step) {
    step->device->wait(step->device);
    double started = lm_now();
    for (lm_slot **slot = open.first; slot < open.end; slot++)
        if (refresh_is_due(optimizer, *slot, step)) optimizer->method->refresh(*slot, step);
    lm_finish_turns(step->workspace);
    step->device->wait(step->device);
    step->refresh_seconds += lm_now() - started;
}

void lm_optimizer_step(lm_optimizer *optimizer, lm_step *step, lm_interval units, double gradient_scale) {
    for (lm_open_slots open = {0}; lm_optimizer_open_next(&open, optimizer, step, units);) {
        for (lm_slot **slot = open.first; slot < open.end; slot++)
            (*slot)->gradient_scale = gradient_scale;
        if (any_refresh_is_due(optimizer, open, step)) timed_refresh(optimizer, open, step);
        for (lm_slot **slot = open.first; slot < open.end; slot++)
            if (!(*slot)->parameter->frozen) optimizer->method->update(*slot, step);
    }
}

void lm_optimizer_end(lm_optimizer *optimizer, lm_step *step) {
    if (step->refreshes) {
        step->refresh_seconds = largest_of_all(optimizer->model, step->refresh_seconds);
        step->discard_state = largest_of_all(optimizer->model, step->discard_state) > 0;
        lm_early_projection_publish(optimizer);
    }
    for (int i = 0; i < optimizer->held_count && step->discard_state; i++)
        lm_slot_discard_state(optimizer->held[i], step->device);
}
