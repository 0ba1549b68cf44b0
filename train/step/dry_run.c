/* Calls the method for each kind of module, before any memory exists and with nothing run. That finds mistakes in
 * its formulas' shapes, and shows how much memory its batches can use. */
#include <stdlib.h>

#include "common/base/memory.h"
#include "train/step/optimizer.h"

/* Many methods treat their first step apart. */
enum { TRIED_UPDATES = 2 };

typedef struct {
    const lm_slot *first;
    int64_t copy_bytes, shared_bytes;
} module_kind;

static int64_t index_in_unit(const lm_slot *slot) {
    return slot->parameter - slot->setup->model->parameters.units[slot->parameter->slice.unit].first;
}

static bool are_alike(const lm_slot *a, const lm_slot *b) {
    return a->parameter->role == b->parameter->role && index_in_unit(a) == index_in_unit(b) &&
           a->weight.rows == b->weight.rows && a->weight.cols == b->weight.cols;
}

static void try_hook(module_kind *kind, const lm_optimizer *optimizer, lm_slot_range module, lm_step *step,
                     lm_phase phase) {
    lm_slot_work *work = lm_method_work(optimizer->method, phase);
    if (!work) return;
    step->phase = phase;
    for (lm_slot **slot = module.first; slot < module.end; slot++)
        lm_slot_open(*slot, step);
    for (lm_slot **slot = module.first; slot < module.end; slot++)
        work(*slot, step, optimizer->method);
    kind->copy_bytes = lm_max(kind->copy_bytes, lm_recorder_discard_module(&step->workspace->recorder));
    int64_t shared_bytes = lm_workspace_finish(step->workspace);
    if (phase == LM_PHASE_PRECONDITION) kind->shared_bytes = shared_bytes;
}

/* The slots and the method's own part of them are put back afterwards. */
static module_kind try_module(lm_optimizer *optimizer, lm_slot_range module) {
    size_t own_bytes = optimizer->method->own_bytes;
    int count = (int)(module.end - module.first);
    lm_slot saved[LM_PARTS];
    char *saved_own = lm_alloc(count, own_bytes);
    for (int i = 0; i < count; i++) {
        saved[i] = *module.first[i];
        if (saved[i].own) memcpy(saved_own + i * own_bytes, saved[i].own, own_bytes);
        module.first[i]->gradient_scale = 1;
    }
    module_kind kind = {.first = *module.first};
    for (int update = 1; update <= TRIED_UPDATES; update++) {
        lm_step step = lm_optimizer_step_at(optimizer, optimizer->setup.schedule->origin + update, 1);
        step.is_dry_run = true;
        try_hook(&kind, optimizer, module, &step, LM_PHASE_REFRESH);
        try_hook(&kind, optimizer, module, &step, LM_PHASE_PRECONDITION);
        try_hook(&kind, optimizer, module, &step, LM_PHASE_UPDATE);
    }
    for (int i = 0; i < count; i++) {
        *module.first[i] = saved[i];
        if (saved[i].own) memcpy(saved[i].own, saved_own + i * own_bytes, own_bytes);
    }
    free(saved_own);
    return kind;
}

static int64_t bytes_of_all_copies(const lm_slot *slot) {
    int64_t bytes = slot->setup->model->storage.without_masters ? lm_arena_bytes(slot->weight) : 0;
    for (const lm_state *state = slot->states; state < slot->states + slot->state_count; state++)
        if (state->stored.dtype != state->tensor->dtype) bytes += lm_arena_bytes(*state->tensor);
    return bytes;
}

/* A dry run does not show the rare work of a refresh or a cycle, so a module that has some may copy all its tensors. */
static int64_t module_bytes(const lm_optimizer *optimizer, lm_slot_range module, const module_kind *kind) {
    bool has_rare_work = optimizer->method->refresh && (*module.first)->parameter->linear;
    int64_t scratch = 0, all_copies = 0;
    for (lm_slot **slot = module.first; slot < module.end; slot++) {
        scratch += (*slot)->scratch_bytes;
        all_copies += bytes_of_all_copies(*slot);
        has_rare_work = has_rare_work || (*slot)->has_rare_work;
    }
    return scratch + (has_rare_work ? all_copies : kind->copy_bytes);
}

/* With bf16 storage, only the matrices of one batch are refreshed together. This many keep all ranks and threads busy.
 */
static int64_t refreshes_at_once(const lm_optimizer *optimizer) {
    const lm_device *device = optimizer->model->device;
    if (!optimizer->method->refresh || optimizer->model->storage.per_layer) return 1;
    return (int64_t)(optimizer->workspace.takes_turns ? device->comm->world_size : 1) *
           (device->batch_bytes > 0 ? 1 : device->threads);
}

/* The arena must hold the neediest module, and more than all that are stepped together would be of no use. Refreshes
 * get more, up to what fp32 copies of the largest tensor and its state would take. */
static int64_t measure_arena(lm_optimizer *optimizer, int64_t batch_bytes) {
    module_kind *kinds = lm_alloc(optimizer->held_count, sizeof *kinds), *kinds_end = kinds;
    int64_t neediest = 0, largest_copies = 0, together = 0, most_together = 0;
    int last_unit = 0;
    lm_slot_range all = lm_optimizer_slots(optimizer, lm_all_units(optimizer->model));
    for (lm_slot_range module = {.end = all.first}; lm_next_module(&module, all);) {
        module_kind *kind = kinds;
        while (kind < kinds_end && !are_alike(kind->first, *module.first))
            kind++;
        if (kind == kinds_end) *kinds_end++ = try_module(optimizer, module);
        int unit = (*module.first)->parameter->slice.unit;
        if (optimizer->model->storage.per_layer && unit != last_unit) together = 0;
        last_unit = unit;
        int64_t bytes = (*module.first)->module_bytes = module_bytes(optimizer, module, kind);
        largest_copies = lm_max(largest_copies, bytes_of_all_copies(*module.first));
        neediest = lm_max(neediest, bytes);
        together += bytes;
        most_together = lm_max(most_together, together);
        optimizer->shared_bytes += kind->shared_bytes;
    }
    free(kinds);
    int64_t for_refreshes = lm_min(refreshes_at_once(optimizer) * neediest, largest_copies);
    return lm_max(neediest, lm_min(most_together, lm_max(batch_bytes, for_refreshes)));
}

lm_status lm_optimizer_plan_batches(lm_optimizer *optimizer, int64_t batch_bytes, lm_error *err) {
    lm_recorder *recorder = &optimizer->workspace.recorder;
    recorder->is_dry_run = true;
    int64_t arena_bytes = measure_arena(optimizer, batch_bytes);
    recorder->is_dry_run = false;
    if (recorder->device.failure) return lm_refuse(err, "%s", recorder->device.failure);
    recorder->splits_matmuls = batch_bytes == 0;
    recorder->prefers_cache = batch_bytes == 0 && recorder->target->batch_bytes == 0;
    lm_workspace_plan(&optimizer->workspace, optimizer->setup.plan, arena_bytes);
    return LM_OK;
}
