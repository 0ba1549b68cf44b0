/* The optimizer tells the model which gradients backward must compute in a step.
 *
 * Under --project_early, a target's gradient is projected by the optimizer's bases on its way, except at a refresh and
 * where clipping needs its whole norm. A linear layer that has a part which is LM_FROZEN_WITH_GRADIENT gives that
 * part's gradient at a refresh, in place of the others'. */
#include "train/step/optimizer.h"

#include <stdlib.h>

#include "common/base/memory.h"

static bool has_gradient_for_refresh(const lm_linear *layer) {
    for (int part = 0; part < LM_PARTS; part++)
        if (layer->parts[part] && layer->parts[part]->training == LM_FROZEN_WITH_GRADIENT) return true;
    return false;
}

static void set_bases(lm_optimizer *optimizer, bool is_whole) {
    const lm_parameters *parameters = &optimizer->model->parameters;
    optimizer->requests_whole = is_whole;
    for (lm_parameter *p = parameters->list; p < parameters->list + parameters->count; p++)
        if (p->linear)
            p->bases = optimizer->bases && p->is_target && !is_whole ? &optimizer->bases[p->linear->index] : NULL;
    lm_gradient_pool_assign(&optimizer->pool);
}

void lm_request_projected_gradients(lm_optimizer *optimizer) {
    set_bases(optimizer, false);
}

void lm_request_gradients(lm_optimizer *optimizer, bool refreshes) {
    const lm_model *model = optimizer->model;
    optimizer->requests_refresh = refreshes && optimizer->bases;
    for (int i = 0; refreshes && i < model->linears.count; i++)
        optimizer->requests_refresh |= has_gradient_for_refresh(&model->linears.list[i]);
    for (lm_parameter *p = model->parameters.list; p < model->parameters.list + model->parameters.count; p++) {
        if (!p->linear) continue;
        p->requires_grad =
            p->training == (refreshes && has_gradient_for_refresh(p->linear) ? LM_FROZEN_WITH_GRADIENT : LM_TRAINED);
    }
    set_bases(optimizer, refreshes || optimizer->options.grad_clipping > 0);
}

/* The inspector needs passes of its own wherever windows may come in another order than its own. */
bool lm_request_whole_gradients(lm_optimizer *optimizer) {
    const lm_parameters *parameters = &optimizer->model->parameters;
    bool asks_for_more = optimizer->pool.entries != NULL;
    for (lm_parameter *p = parameters->list; p < parameters->list + parameters->count; p++) {
        if (p->training == LM_FROZEN) continue;
        asks_for_more |= !p->requires_grad || p->bases;
        p->requires_grad = true;
    }
    set_bases(optimizer, true);
    return asks_for_more;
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

void lm_early_projection_plan(lm_optimizer *optimizer, int64_t spare_bytes) {
    const lm_model *model = optimizer->model;
    optimizer->bases = lm_alloc(model->linears.count, sizeof *optimizer->bases);
    for (const lm_slot *slot = optimizer->whole_slots; slot < optimizer->whole_slots + model->parameters.count; slot++)
        for (const lm_state *state = slot->states; state < slot->states + slot->state_count; state++) {
            lm_tensor *basis = basis_of(optimizer, slot, state), shape = state->stored;
            if (basis) *basis = shape;
            if (basis && needs_copy(optimizer, state))
                lm_plan_add(optimizer->setup.plan, basis, LM_MEMORY_BUFFERS, model->dtype, shape.rows, shape.cols);
        }
    lm_request_projected_gradients(optimizer);
    if (!optimizer->setup.shards->storage.pooled_gradients) return;
    lm_gradient_pool_plan(&optimizer->pool, optimizer->setup.shards, optimizer->setup.plan, spare_bytes);
    lm_gradient_pool_assign(&optimizer->pool);
}

/* All bases are converted in one launch, and broadcast in one collective. */
void lm_early_projection_publish(const lm_optimizer *optimizer) {
    const lm_shards *shards = optimizer->setup.shards;
    lm_device *device = optimizer->model->device;
    if (!optimizer->bases) return;
    int64_t most = 2 * (int64_t)optimizer->model->linears.count, copy_count = 0, broadcast_count = 0;
    lm_formula *copies = lm_alloc(most, sizeof *copies);
    lm_collective *broadcasts = lm_alloc(most, sizeof *broadcasts);
    for (int i = 0; i < optimizer->model->parameters.count; i++) {
        const lm_slot *whole = &optimizer->whole_slots[i];
        for (int k = 0; k < whole->state_count; k++) {
            lm_tensor *basis = basis_of(optimizer, whole, &whole->states[k]);
            lm_tensor stored = optimizer->slots[i].states[k].stored;
            if (!basis) continue;
            if (!needs_copy(optimizer, &whole->states[k]))
                *basis = stored;
            else if (stored.data)
                copies[copy_count++] = lm_copy_formula(*basis, stored, (lm_rounding){0});
            if (shards->storage.sharding == LM_SHARD_NONE) continue;
            int owner = (int)lm_owning_ranks(shards, whole->parameter).first;
            broadcasts[broadcast_count++] =
                (lm_collective){LM_BROADCAST, owner, lm_flattened(*basis), lm_shards_group(shards)};
        }
    }
    device->compute(device, copies, copy_count);
    if (broadcast_count > 0)
        device->wait_collectives(device, device->start_collectives(device, broadcasts, broadcast_count));
    free(copies);
    free(broadcasts);
}
