#include "train/step/early_projection.h"

#include "common/base/memory.h"

static lm_tensor *basis_of(const lm_model *model, const lm_parameter *p, const lm_state *state) {
    if (!p->projection) return NULL;
    lm_gradient_bases *bases = &model->bases[p->projection->index];
    if (strcmp(state->name, LM_LEFT_BASIS_NAME) == 0) return &bases->left;
    return strcmp(state->name, LM_RIGHT_BASIS_NAME) == 0 ? &bases->right : NULL;
}

/* Otherwise the passes read the optimizer's own tensor. */
static bool needs_copy(const lm_optimizer *optimizer, const lm_state *outline) {
    const lm_model *model = optimizer->model;
    return model->storage.sharding != LM_SHARD_NONE || lm_stored_dtype(outline, &optimizer->setup) != model->dtype;
}

void lm_early_projection_plan(const lm_optimizer *optimizer) {
    lm_model *model = optimizer->model;
    model->bases = lm_alloc(model->parameters.projection_count, sizeof *model->bases);
    for (const lm_slot *slot = optimizer->outlines; slot < optimizer->outlines + model->parameters.count; slot++)
        for (const lm_state *state = slot->states; state < slot->states + slot->state_count; state++) {
            lm_tensor *basis = basis_of(model, slot->parameter, state), shape = state->stored;
            if (basis) *basis = shape;
            if (basis && needs_copy(optimizer, state))
                lm_plan_add(optimizer->setup.plan, basis, LM_MEMORY_BUFFERS, model->dtype, shape.rows, shape.cols);
        }
}

static int64_t publish(const lm_optimizer *optimizer, int parameter, int state) {
    const lm_model *model = optimizer->model;
    const lm_parameter *p = &model->parameters.list[parameter];
    const lm_state *outline = &optimizer->outlines[parameter].states[state];
    lm_tensor *basis = basis_of(model, p, outline), stored = optimizer->slots[parameter].states[state].stored;
    if (!basis) return 0;
    if (!needs_copy(optimizer, outline)) {
        *basis = stored;
        return 0;
    }
    lm_tensor copy = *basis;
    if (stored.data) LM_COMPUTE(model->device, "copy = stored", copy, stored);
    if (model->storage.sharding == LM_SHARD_NONE) return 0;
    int owner = (int)lm_owning_ranks(&model->owners, &model->parameters, p).first;
    return model->device->exchange(model->device, &(lm_transfer){LM_COPY_FROM_ROOT, owner, lm_flattened(copy)}, 1);
}

void lm_early_projection_publish(const lm_optimizer *optimizer) {
    const lm_model *model = optimizer->model;
    int64_t ticket = 0;
    for (int i = 0; i < model->parameters.count && model->bases; i++)
        for (int state = 0; state < optimizer->outlines[i].state_count; state++)
            ticket = lm_max(ticket, publish(optimizer, i, state));
    model->device->await_exchange(model->device, ticket);
}
