#include "train/optimizers/optimizer.h"

#include <math.h>
#include <stdlib.h>

#include "common/base/log.h"
#include "common/base/memory.h"

/* Walks the slots of the trained parameters, from NULL to NULL. */
static lm_slot *next_slot(const lm_optimizer *optimizer, lm_slot *slot) {
    const lm_slot *end = optimizer->slots + optimizer->model->parameters.count;
    for (slot = slot ? slot + 1 : optimizer->slots; slot < end; slot++)
        if (!slot->parameter->frozen) return slot;
    return NULL;
}

#define EACH_SLOT(slot, optimizer)                                                                                     \
    lm_slot *slot = next_slot(optimizer, NULL);                                                                        \
    slot;                                                                                                              \
    (slot) = next_slot(optimizer, slot)

static bool is_target(const lm_parameter *p, const lm_layers *layers) {
    bool regular_b = p->part == LM_PART_B && layers->form == LM_LAYERS_SLTRAIN;
    return p->projection && p->part <= LM_PART_B && !regular_b;
}

lm_status lm_optimizer_declare(lm_optimizer *optimizer, lm_plan *plan, lm_model *model, lm_setup setup, lm_error *err) {
    const lm_method *method = optimizer->method;
    setup.options = &optimizer->options;
    setup.model = optimizer->model = model;
    setup.plan = plan;
    setup.workspace = &optimizer->workspace;
    optimizer->setup = setup;
    optimizer->workspace.device = model->device;
    if (method->check) LM_TRY(method->check(&optimizer->setup, err));

    optimizer->slots = lm_alloc(model->parameters.count, sizeof *optimizer->slots);
    for (int i = 0; i < model->parameters.count; i++)
        optimizer->slots[i].parameter = &model->parameters.list[i];
    for (EACH_SLOT(slot, optimizer)) {
        lm_region region = slot->parameter->place.region;
        slot->is_target = is_target(slot->parameter, &model->config.layers);
        slot->weight = (lm_tensor){NULL, LM_F32, region.rows, region.cols, region.stride};
        slot->own = lm_alloc(1, method->own_bytes);
        lm_workspace_begin_user(&optimizer->workspace);
        method->declare(slot, &optimizer->setup);
    }
    return LM_OK;
}

void lm_optimizer_prepare(lm_optimizer *optimizer) {
    lm_workspace_prepare(&optimizer->workspace);
    for (EACH_SLOT(slot, optimizer)) {
        slot->weight = lm_master(optimizer->model, slot->parameter->place);
        slot->raw_gradient = lm_gradient(optimizer->model, slot->parameter->place);
    }
}

void lm_optimizer_free(lm_optimizer *optimizer) {
    for (int i = 0; optimizer->slots && i < optimizer->model->parameters.count; i++)
        free(optimizer->slots[i].own);
    free(optimizer->slots);
    lm_workspace_free(&optimizer->workspace);
    *optimizer = (lm_optimizer){0};
}

static bool any_refresh_is_due(const lm_optimizer *optimizer, const lm_step *step) {
    if (!optimizer->method->refresh) return false;
    for (EACH_SLOT(slot, optimizer))
        if (optimizer->method->refresh_is_due(slot, step)) return true;
    return false;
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
    model->dense_gradients = model->config.layers.form == LM_LAYERS_GOLORE && any_refresh_is_due(optimizer, &step);
    return step;
}

static double timed_refresh(const lm_optimizer *optimizer, lm_step *step) {
    step->device->wait(step->device);
    double started = lm_now();
    for (EACH_SLOT(slot, optimizer))
        if (optimizer->method->refresh_is_due(slot, step)) optimizer->method->refresh(slot, step);
    lm_finish_turns(step->workspace);
    step->device->wait(step->device);
    return lm_now() - started;
}

double lm_optimizer_step(lm_optimizer *optimizer, lm_step *step, double gradient_norm, double loss_scale) {
    const lm_model *model = optimizer->model;
    double bound = optimizer->options.grad_clipping;
    for (EACH_SLOT(slot, optimizer)) {
        slot->gradient_scale = (bound > 0 ? fmin(1, bound / (gradient_norm + 1e-6)) : 1) / loss_scale;
        if (model->masters) slot->unrounded = lm_weight(model, slot->parameter->place);
    }
    double refresh_seconds = any_refresh_is_due(optimizer, step) ? timed_refresh(optimizer, step) : NAN;
    for (EACH_SLOT(slot, optimizer)) {
        optimizer->method->update(slot, step);
        if (lm_slot_take_rounded(slot).data) lm_model_round(model, slot->parameter);
    }
    lm_run_queued(step->workspace);
    if (step->discard_state)
        for (EACH_SLOT(slot, optimizer))
            lm_slot_discard_state(slot, step->device);
    return refresh_seconds;
}
