#include "train/step/gradient_requests.h"

#include <stdlib.h>

#include "common/base/memory.h"

static bool has_gradient_for_refresh(const lm_linear *layer) {
    for (int part = 0; part < LM_PARTS; part++)
        if (layer->parts[part] && layer->parts[part]->training == LM_FROZEN_WITH_GRADIENT) return true;
    return false;
}

void lm_request_gradients(lm_optimizer *optimizer, bool refreshes) {
    const lm_model *model = optimizer->model;
    optimizer->requests_refresh = refreshes && (optimizer->bases || has_gradient_for_refresh(model->linears.list));
    for (lm_parameter *p = model->parameters.list; p < model->parameters.list + model->parameters.count; p++) {
        if (!p->linear) continue;
        p->requires_grad =
            p->training == (refreshes && has_gradient_for_refresh(p->linear) ? LM_FROZEN_WITH_GRADIENT : LM_TRAINED);
        p->bases = optimizer->bases && !refreshes ? &optimizer->bases[p->linear->index] : NULL;
    }
}

static lm_tensor *basis_of(const lm_optimizer *optimizer, const lm_slot *slot, const lm_state *state) {
    if (!slot->parameter->linear) return NULL;
    lm_gradient_bases *bases = &optimizer->bases[slot->parameter->linear->index];
    if (state->tensor == slot->left_basis) return &bases->left;
    return state->tensor == slot->right_basis ? &bases->right : NULL;
}

/* Without a copy, backward reads the optimizer's own tensor. */
static bool needs_copy(const lm_optimizer *optimizer, const lm_state *whole) {
    return optimizer->setup.shards->storage.sharding != LM_SHARD_NONE ||
           lm_stored_dtype(whole, &optimizer->setup) != optimizer->model->dtype;
}

void lm_early_projection_plan(lm_optimizer *optimizer) {
    const lm_model *model = optimizer->model;
    optimizer->bases = lm_alloc(model->linears.count, sizeof *optimizer->bases);
    for (const lm_slot *slot = optimizer->whole_slots; slot < optimizer->whole_slots + model->parameters.count; slot++)
        for (const lm_state *state = slot->states; state < slot->states + slot->state_count; state++) {
            lm_tensor *basis = basis_of(optimizer, slot, state), shape = state->stored;
            if (basis) *basis = shape;
            if (basis && needs_copy(optimizer, state))
                lm_plan_add(optimizer->setup.plan, basis, LM_MEMORY_BUFFERS, model->dtype, shape.rows, shape.cols);
        }
    lm_request_gradients(optimizer, false);
}

/* All bases are converted in one launch, and broadcast in one collective. */
typedef struct {
    lm_formula *copies;
    lm_collective *broadcasts;
    int64_t copy_count, broadcast_count;
} publication;

static void add_basis(publication *list, const lm_optimizer *optimizer, int parameter, int state) {
    const lm_shards *shards = optimizer->setup.shards;
    const lm_slot *whole = &optimizer->whole_slots[parameter];
    lm_tensor *basis = basis_of(optimizer, whole, &whole->states[state]);
    lm_tensor stored = optimizer->slots[parameter].states[state].stored;
    if (!basis) return;
    if (!needs_copy(optimizer, &whole->states[state])) {
        *basis = stored;
        return;
    }
    if (stored.data) list->copies[list->copy_count++] = lm_copy_formula(*basis, stored, (lm_rounding){0});
    if (shards->storage.sharding == LM_SHARD_NONE) return;
    int owner = (int)lm_owning_ranks(shards, whole->parameter).first;
    list->broadcasts[list->broadcast_count++] = (lm_collective){LM_BROADCAST, owner, lm_flattened(*basis)};
}

void lm_early_projection_publish(const lm_optimizer *optimizer) {
    const lm_model *model = optimizer->model;
    lm_device *device = model->device;
    if (!optimizer->bases) return;
    int64_t most = 2 * (int64_t)model->linears.count;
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
