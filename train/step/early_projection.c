#include "train/step/early_projection.h"

#include <stdlib.h>

#include "common/base/memory.h"

static lm_tensor *basis_of(const lm_model *model, const lm_slot *slot, const lm_state *state) {
    if (!slot->parameter->linear) return NULL;
    lm_gradient_bases *bases = &model->bases[slot->parameter->linear->index];
    if (state->tensor == slot->left_basis) return &bases->left;
    return state->tensor == slot->right_basis ? &bases->right : NULL;
}

/* Otherwise the passes read the optimizer's own tensor. */
static bool needs_copy(const lm_optimizer *optimizer, const lm_state *outline) {
    const lm_model *model = optimizer->model;
    return model->storage.sharding != LM_SHARD_NONE || lm_stored_dtype(outline, &optimizer->setup) != model->dtype;
}

void lm_early_projection_plan(const lm_optimizer *optimizer) {
    lm_model *model = optimizer->model;
    model->bases = lm_alloc(model->parameters.linear_count, sizeof *model->bases);
    for (const lm_slot *slot = optimizer->whole_slots; slot < optimizer->whole_slots + model->parameters.count; slot++)
        for (const lm_state *state = slot->states; state < slot->states + slot->state_count; state++) {
            lm_tensor *basis = basis_of(model, slot, state), shape = state->stored;
            if (basis) *basis = shape;
            if (basis && needs_copy(optimizer, state))
                lm_plan_add(optimizer->setup.plan, basis, LM_MEMORY_BUFFERS, model->dtype, shape.rows, shape.cols);
        }
}

/* All bases are converted in one launch, and broadcast in one collective. */
typedef struct {
    lm_formula *copies;
    lm_collective *broadcasts;
    int64_t copy_count, broadcast_count;
} publication;

static void add_basis(publication *list, const lm_optimizer *optimizer, int parameter, int state) {
    const lm_model *model = optimizer->model;
    const lm_parameter *p = &model->parameters.list[parameter];
    const lm_state *outline = &optimizer->whole_slots[parameter].states[state];
    lm_tensor *basis = basis_of(model, &optimizer->whole_slots[parameter], outline),
              stored = optimizer->slots[parameter].states[state].stored;
    if (!basis) return;
    if (!needs_copy(optimizer, outline)) {
        *basis = stored;
        return;
    }
    if (stored.data) list->copies[list->copy_count++] = lm_copy_formula(*basis, stored, (lm_rounding){0});
    if (model->storage.sharding == LM_SHARD_NONE) return;
    int owner = (int)lm_owning_ranks(&model->owners, &model->parameters, p).first;
    list->broadcasts[list->broadcast_count++] = (lm_collective){LM_BROADCAST, owner, lm_flattened(*basis)};
}

void lm_early_projection_publish(const lm_optimizer *optimizer) {
    const lm_model *model = optimizer->model;
    lm_device *device = model->device;
    if (!model->bases) return;
    int64_t most = 2 * (int64_t)model->parameters.linear_count;
    publication list = {.copies = lm_alloc(most, sizeof(lm_formula)),
                        .broadcasts = lm_alloc(most, sizeof(lm_collective))};
    for (int i = 0; i < model->parameters.count; i++)
        for (int state = 0; state < optimizer->whole_slots[i].state_count; state++)
            add_basis(&list, optimizer, i, state);
    device->compute(device, list.copies, list.copy_count);
    if (list.broadcast_count > 0)
        device->wait_collectives(device, device->start_collectives(device, list.broadcasts, list.broadcast_count));
    free(list.copies);
    free(list.broadcasts);
}
