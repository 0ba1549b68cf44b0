#include "train/step/optimizer.h"

#include <math.h>

#include "common/base/log.h"
#include "train/step/early_projection.h"

lm_slot_range lm_optimizer_slots(const lm_optimizer *optimizer, lm_interval units) {
    lm_slot_range range = {optimizer->held, optimizer->held + optimizer->held_count};
    while (range.first < range.end && (*range.first)->parameter->slice.unit < units.first)
        range.first++;
    while (range.first < range.end && range.end[-1]->parameter->slice.unit >= units.first + units.count)
        range.end--;
    return range;
}

bool lm_next_module(lm_slot_range *module, lm_slot_range all) {
    module->first = module->end;
    while (module->end < all.end &&
           lm_first_in_module((*module->end)->parameter) == lm_first_in_module((*module->first)->parameter))
        module->end++;
    return module->end > module->first;
}

static void open_slots(lm_slot_range slots, lm_step *step, lm_phase phase) {
    step->phase = phase;
    for (lm_slot **slot = slots.first; slot < slots.end; slot++)
        lm_slot_open(*slot, step);
}

static void record_work(lm_slot_range slots, lm_step *step, lm_slot_work *work, const void *context) {
    for (lm_slot_range module = {.end = slots.first}; lm_next_module(&module, slots);) {
        for (lm_slot **slot = module.first; slot < module.end; slot++)
            work(*slot, step, context);
        lm_recorder_end_module(&step->workspace->recorder);
    }
}

static int64_t work_on_slots(lm_slot_range slots, lm_step *step, lm_slot_work *work, const void *context) {
    record_work(slots, step, work, context);
    return lm_workspace_finish(step->workspace);
}

static void close_slots(lm_slot_range slots, lm_step *step) {
    for (lm_slot **slot = slots.first; slot < slots.end; slot++)
        lm_slot_close(*slot, step);
    lm_recorder_flush(&step->workspace->recorder);
}

int64_t lm_optimizer_for_each(const lm_optimizer *optimizer, lm_step *step, lm_interval units, lm_phase phase,
                              lm_slot_work *work, const void *context) {
    lm_slot_range slots = lm_optimizer_slots(optimizer, units);
    open_slots(slots, step, phase);
    int64_t shared_bytes = work_on_slots(slots, step, work, context);
    close_slots(slots, step);
    return shared_bytes;
}

static bool refresh_is_due(const lm_method *method, const lm_slot *slot, const lm_step *step) {
    return method->refresh && !slot->parameter->frozen && method->refresh_is_due(slot, step);
}

static bool any_refresh_is_due(const lm_optimizer *optimizer, lm_slot_range slots, const lm_step *step) {
    for (lm_slot **slot = slots.first; slot < slots.end; slot++)
        if (refresh_is_due(optimizer->method, *slot, step)) return true;
    return false;
}

static void refresh_slot(lm_slot *slot, lm_step *step, const void *method) {
    if (refresh_is_due(method, slot, step)) ((const lm_method *)method)->refresh(slot, step);
}

static void precondition_slot(lm_slot *slot, lm_step *step, const void *method) {
    if (!slot->parameter->frozen) ((const lm_method *)method)->precondition(slot, step);
}

static void update_slot(lm_slot *slot, lm_step *step, const void *method) {
    if (!slot->parameter->frozen) ((const lm_method *)method)->update(slot, step);
}

lm_slot_work *lm_method_work(const lm_method *method, lm_phase phase) {
    if (phase == LM_PHASE_REFRESH) return method->refresh ? refresh_slot : NULL;
    if (phase == LM_PHASE_PRECONDITION) return method->precondition ? precondition_slot : NULL;
    return update_slot;
}

static void discard_slot_state(lm_slot *slot, lm_step *step, const void *unused) {
    (void)unused;
    for (int i = 0; i < slot->state_count; i++)
        step->device->fill(step->device, *slot->states[i].tensor, 0);
    slot->steps = 0;
}

void lm_optimizer_discard_state(const lm_optimizer *optimizer, lm_step *step) {
    lm_optimizer_for_each(optimizer, step, lm_all_units(optimizer->model), step->phase, discard_slot_state, NULL);
}

/* Under sharding, only the owners know. */
static double largest_of_all(const lm_model *model, double value) {
    if (model->storage.sharding != LM_SHARD_NONE)
        lm_comm_all_reduce(model->device->comm, &value, 1, LM_F64, LM_REDUCE_MAX);
    return value;
}

lm_step lm_optimizer_step_at(lm_optimizer *optimizer, int64_t update, double schedule_factor) {
    double lr = optimizer->setup.schedule->lr * schedule_factor;
    return (lm_step){.device = optimizer->workspace.device,
                     .options = &optimizer->options,
                     .setup = &optimizer->setup,
                     .workspace = &optimizer->workspace,
                     .slots = optimizer->slots,
                     .update = update,
                     .schedule_factor = schedule_factor,
                     .lr = lr,
                     .decay = 1 - lr * optimizer->options.weight_decay};
}

lm_step lm_optimizer_begin(lm_optimizer *optimizer, int64_t update) {
    lm_model *model = optimizer->model;
    lm_step step = lm_optimizer_step_at(optimizer, update, lm_schedule_factor(optimizer->setup.schedule, update - 1));
    lm_slot_range all = lm_optimizer_slots(optimizer, lm_all_units(model));
    step.refreshes = optimizer->method->refresh && largest_of_all(model, any_refresh_is_due(optimizer, all, &step)) > 0;
    lm_model_expect_refresh(model, step.refreshes);
    return step;
}

double lm_optimizer_gradient_scale(const lm_optimizer *optimizer, double gradient_norm, double loss_scale) {
    double bound = optimizer->options.grad_clipping;
    return (bound > 0 ? fmin(1, bound / (gradient_norm + 1e-6)) : 1) / loss_scale;
}

/* The device is idle before the first refresh, since the gradient's norm has just been read from it. */
static void timed_refresh(const lm_optimizer *optimizer, lm_step *step, lm_slot_range slots) {
    lm_device *device = optimizer->model->device;
    if (!any_refresh_is_due(optimizer, slots, step)) return;
    double started = lm_now();
    lm_range_push(device, "refresh", -1);
    work_on_slots(slots, step, refresh_slot, optimizer->method);
    device->wait(device);
    lm_range_pop(device);
    step->refresh_seconds += lm_now() - started;
}

static void step_slots(const lm_optimizer *optimizer, lm_step *step, lm_slot_range slots) {
    const lm_method *method = optimizer->method;
    bool reopens = method->precondition && !step->workspace->recorder.holds_batch;
    open_slots(slots, step, reopens ? LM_PHASE_PRECONDITION : LM_PHASE_UPDATE);
    timed_refresh(optimizer, step, slots);
    if (method->precondition) step->shared_bytes += work_on_slots(slots, step, precondition_slot, method);
    if (reopens) {
        close_slots(slots, step);
        open_slots(slots, step, LM_PHASE_UPDATE);
    }
    record_work(slots, step, update_slot, method);
    step->workspace->recorder.holds_batch = false;
    lm_workspace_finish(step->workspace);
    close_slots(slots, step);
}

/* Gives the first of these modules that fit the arena together. */
static lm_slot_range modules_that_fit(const lm_optimizer *optimizer, lm_slot_range slots) {
    lm_slot_range fitting = {slots.first, slots.first};
    int64_t bytes = 0;
    for (lm_slot_range module = fitting; lm_next_module(&module, slots); fitting.end = module.end) {
        bytes += (*module.first)->module_bytes;
        if (bytes > optimizer->workspace.recorder.arena.cols && fitting.end > fitting.first) break;
    }
    return fitting;
}

/* A refreshed tensor must reach `update` before it is rounded to bf16. Otherwise two-sided GaLore's projection of that
 * step's gradient, which is diagonal, would have noise beside its diagonal, and Adam would scale that up to full steps.
 * So each batch is held open from its refresh to its update. */
void lm_optimizer_step(lm_optimizer *optimizer, lm_step *step, lm_interval units, double gradient_scale) {
    lm_slot_range slots = lm_optimizer_slots(optimizer, units);
    bool holds_batches = lm_has_bf16_storage(&optimizer->setup) && any_refresh_is_due(optimizer, slots, step);
    lm_range_push(optimizer->model->device, "optimizer", -1);
    for (lm_slot **slot = slots.first; slot < slots.end; slot++)
        (*slot)->gradient_scale = gradient_scale;
    while (slots.first < slots.end) {
        lm_slot_range batch = holds_batches ? modules_that_fit(optimizer, slots) : slots;
        optimizer->workspace.recorder.holds_batch = holds_batches;
        step_slots(optimizer, step, batch);
        slots.first = batch.end;
    }
    lm_range_pop(optimizer->model->device);
}

void lm_optimizer_end(lm_optimizer *optimizer, lm_step *step) {
    if (step->refreshes) {
        step->refresh_seconds = largest_of_all(optimizer->model, step->refresh_seconds);
        step->discard_state = largest_of_all(optimizer->model, step->discard_state) > 0;
        lm_early_projection_publish(optimizer);
    }
    if (step->discard_state) lm_optimizer_discard_state(optimizer, step);
}
