/* This file plans the optimizer's memory. What the method declares becomes the state of this rank's shard, and a dry
 * run of the method sizes the arena that holds its scratch. */
#include <math.h>
#include <stdlib.h>

#include "common/base/memory.h"
#include "train/step/batching.h"
#include "train/step/optimizer.h"

/* lm_optimizer_project multiplies a block's whole gradient by each of its bases in turn. */
static void declare_projection_scratch(lm_slot *slot) {
    if (!slot->setup->shards->storage.pooled_gradients || !slot->is_target || !slot->parameter->linear) return;
    lm_tensor *scratch = slot->projection_scratch;
    int64_t rows = slot->left_basis ? slot->left_basis->cols : slot->weight.rows;
    if (slot->left_basis) lm_declare_scratch(slot->setup, scratch++, rows, slot->weight.cols);
    if (slot->right_basis) lm_declare_scratch(slot->setup, scratch, rows, slot->right_basis->rows);
}

static void declare_slot(lm_slot *slot, const lm_method *method, const lm_setup *setup, const lm_parameter *p,
                         int64_t rows) {
    lm_region region = p->region;
    lm_group_settings own = lm_param_groups_settings(setup->groups, p->name);
    *slot = (lm_slot){.setup = setup,
                      .parameter = p,
                      .is_target = p->is_target,
                      .is_excluded = lm_param_groups_exclude(setup->groups, p),
                      .has_group_decay = !isnan(own.weight_decay),
                      .lr_scale = isnan(own.lr_scale) ? 1 : own.lr_scale,
                      .weight_decay = isnan(own.weight_decay) ? setup->options->weight_decay : own.weight_decay,
                      .weight = {NULL, LM_F32, rows, region.cols, region.stride}};
    if (lm_is_frozen(p) || rows == 0) return;
    slot->own = lm_alloc(1, method->own_bytes);
    method->declare(slot);
    declare_projection_scratch(slot);
    slot->scratch_bytes = lm_workspace_take_scratch_bytes(setup->workspace);
    for (int i = 0; i < slot->state_count; i++) {
        uintptr_t offset = (uintptr_t)slot->states[i].tensor - (uintptr_t)slot->own;
        assert(offset < method->own_bytes && "a state's tensor lies in slot->own, whose size is own_bytes");
    }
}

/* The whole slots get no memory, so their scratch goes to a workspace that is thrown away. */
static void declare_whole_slots(lm_optimizer *optimizer) {
    const lm_parameters *parameters = &optimizer->model->parameters;
    lm_plan unused = {0};
    lm_workspace workspace;
    lm_workspace_open(&workspace, optimizer->model->device, LM_NO_REPLICAS);
    lm_setup setup = optimizer->setup;
    setup.plan = &unused;
    setup.workspace = &workspace;
    for (int i = 0; i < parameters->count; i++) {
        declare_slot(&optimizer->whole_slots[i], optimizer->method, &setup, &parameters->list[i],
                     parameters->list[i].region.rows);
        optimizer->whole_slots[i].setup = &optimizer->setup;
        for (int state = 0; state < optimizer->whole_slots[i].state_count; state++)
            optimizer->has_evaluation_weights |= optimizer->whole_slots[i].states[state].is_evaluation_weight;
    }
    lm_workspace_close(&workspace);
    lm_plan_free(&unused);
}

static void plan_states(lm_slot *slot, const lm_setup *setup) {
    slot->first_buffer =
        lm_recorder_add_buffers(&setup->workspace->recorder, LM_SLOT_MODEL_BUFFERS + slot->state_count);
    for (lm_state *state = slot->states; state < slot->states + slot->state_count; state++)
        if (state->lies_in_gradient)
            state->stored.dtype = lm_stored_dtype(state, setup);
        else
            lm_plan_add(setup->plan, &state->stored, LM_MEMORY_OPTIMIZER, lm_stored_dtype(state, setup),
                        state->stored.rows, state->stored.cols);
}

static void add_module(lm_optimizer *optimizer, const lm_parameter *first) {
    lm_module *module = &optimizer->modules[optimizer->module_count++];
    for (int part = 0; part < (first->linear ? LM_PARTS : 1); part++) {
        const lm_parameter *p = first->linear ? first->linear->parts[part] : first;
        if (!p) continue;
        lm_slot *slot = &optimizer->slots[p - optimizer->model->parameters.list];
        module->slots[module->slot_count++] = slot;
        plan_states(slot, &optimizer->setup);
    }
}

lm_status lm_optimizer_declare(lm_optimizer *optimizer, lm_plan *plan, lm_setup setup, lm_error *err) {
    lm_model *model = setup.shards->model;
    const lm_method *method = optimizer->method;
    const lm_parameter *list = model->parameters.list;
    int count = model->parameters.count;
    setup.options = &optimizer->options;
    setup.model = optimizer->model = model;
    setup.plan = plan;
    setup.workspace = &optimizer->workspace;
    optimizer->setup = setup;
    lm_workspace_open(&optimizer->workspace, model->device,
                      (lm_replicas){lm_shards_replica(setup.shards), lm_shards_replica_count(setup.shards),
                                    lm_shards_are_hybrid(setup.shards) ? LM_REPLICA_GROUP : LM_WORLD});
    if (method->check) LM_TRY(method->check(&optimizer->setup, err));

    optimizer->slots = lm_alloc(count, sizeof *optimizer->slots);
    optimizer->whole_slots = lm_alloc(count, sizeof *optimizer->whole_slots);
    optimizer->modules = lm_alloc(count, sizeof *optimizer->modules);
    declare_whole_slots(optimizer);
    for (int i = 0; i < count; i++)
        declare_slot(&optimizer->slots[i], method, &optimizer->setup, &list[i],
                     lm_local_rows(setup.shards, &list[i]).count);
    for (int i = 0; i < count; i++)
        if (optimizer->slots[i].weight.rows > 0 && lm_first_in_module(&list[i]) == &list[i])
            add_module(optimizer, &list[i]);
    return LM_OK;
}

void lm_optimizer_expect_rare_work(const lm_optimizer *optimizer, lm_slot *slot) {
    slot->scratch_bytes = lm_max(slot->scratch_bytes, lm_workspace_take_scratch_bytes(optimizer->setup.workspace));
    slot->has_rare_work = true;
}

void lm_optimizer_free(lm_optimizer *optimizer) {
    for (int i = 0; optimizer->slots && i < optimizer->model->parameters.count; i++) {
        free(optimizer->slots[i].own);
        free(optimizer->whole_slots[i].own);
    }
    free(optimizer->slots);
    free(optimizer->whole_slots);
    free(optimizer->modules);
    free(optimizer->bases);
    lm_gradient_pool_free(&optimizer->pool);
    lm_workspace_close(&optimizer->workspace);
    *optimizer = (lm_optimizer){.options = optimizer->options, .method = optimizer->method};
}

/* Where a parameter is split, a state has an entry for each of its elements, or one for each grain. */
lm_interval lm_state_span(const lm_optimizer *optimizer, int parameter, int state, int rank) {
    const lm_shards *shards = optimizer->setup.shards;
    const lm_slot *whole_slot = &optimizer->whole_slots[parameter];
    lm_tensor weight = whole_slot->weight, whole = lm_saved_shape(&whole_slot->states[state]);
    lm_interval rows = lm_owned_rows(shards, whole_slot->parameter, rank);
    int64_t entries = whole.rows * whole.cols;
    if (rows.count == 0 || rows.count == weight.rows) return (lm_interval){0, rows.count > 0 ? entries : 0};
    int64_t grain = entries == weight.rows * weight.cols ? 1 : shards->storage.split_grain;
    assert(entries == lm_ceil_div(weight.rows * weight.cols, grain));
    return (lm_interval){rows.first * weight.cols / grain, lm_ceil_div(rows.count * weight.cols, grain)};
}

/* A dry run calls the method for one module, before any memory exists and with nothing run. That finds mistakes in the
 * method's calls, and measures these figures. */
typedef struct {
    const lm_module *module;
    int64_t copy_bytes;      /* The module's fp32 copies of bf16 tensors take this much. */
    int64_t open_copy_bytes; /* They take at most this much in a batch that stays open through all phases. */
    int64_t shared_bytes;    /* `precondition` broadcasts this much. */
} dry_run;

/* Many methods treat their first step apart, so a dry run takes two. */
enum { DRY_RUN_STEPS = 2 };

/* The slots, and the method's own part of them, are restored afterwards. */
static dry_run run_dry(lm_optimizer *optimizer, const lm_module *module) {
    static const lm_phase phases[] = {LM_PHASE_REFRESH, LM_PHASE_PRECONDITION, LM_PHASE_UPDATE};
    size_t own_bytes = optimizer->method->own_bytes;
    lm_slot saved[LM_PARTS];
    char *saved_own = lm_alloc(module->slot_count, own_bytes);
    int slot_count = module->slot_count;
    for (int i = 0; i < slot_count; i++) {
        saved[i] = *module->slots[i];
        if (saved[i].own) memcpy(saved_own + i * own_bytes, saved[i].own, own_bytes);
    }
    lm_recorder *recorder = &optimizer->workspace.recorder;
    /* A gradient that is clipped, or has a loss scale, may be written in order to scale it. */
    double gradient_scale = optimizer->options.grad_clipping > 0 || optimizer->model->dtype == LM_F16 ? 0.5 : 1;
    dry_run result = {.module = module};
    int64_t most_copy_bytes[LM_PHASE_PRECONDITION + 1] = {0};
    for (int step = 1; step <= DRY_RUN_STEPS; step++)
        for (size_t i = 0; i < sizeof phases / sizeof *phases; i++) {
            for (int k = 0; k < slot_count; k++)
                module->slots[k]->gradient_scale = gradient_scale;
            lm_optimizer_record_dry_run(optimizer, module, optimizer->setup.schedule->origin + step, phases[i]);
            most_copy_bytes[phases[i]] = lm_max(most_copy_bytes[phases[i]], lm_batching_discard_module(recorder));
            recorder->keeps_batch_open = lm_optimizer_carries_in_copies(optimizer);
            int64_t shared_bytes = lm_workspace_finish(&optimizer->workspace);
            recorder->keeps_batch_open = false;
            lm_batching_flush(recorder);
            if (phases[i] == LM_PHASE_PRECONDITION) result.shared_bytes = shared_bytes;
        }
    for (size_t i = 0; i < sizeof phases / sizeof *phases; i++) {
        result.copy_bytes = lm_max(result.copy_bytes, most_copy_bytes[phases[i]]);
        result.open_copy_bytes += most_copy_bytes[phases[i]];
    }
    for (int i = 0; i < slot_count; i++) {
        *module->slots[i] = saved[i];
        if (saved[i].own) memcpy(saved[i].own, saved_own + i * own_bytes, own_bytes);
    }
    free(saved_own);
    return result;
}

static int64_t index_in_unit(const lm_slot *slot) {
    return slot->parameter - slot->parameter->unit->first;
}

static bool slots_are_alike(const lm_slot *a, const lm_slot *b) {
    return a->parameter->role == b->parameter->role && index_in_unit(a) == index_in_unit(b) &&
           a->weight.rows == b->weight.rows && a->weight.cols == b->weight.cols && a->is_target == b->is_target &&
           a->parameter->training == b->parameter->training && a->lr_scale == b->lr_scale &&
           a->weight_decay == b->weight_decay && a->is_excluded == b->is_excluded;
}

/* One dry run serves all modules that are alike, such as the q_proj of every block. */
static bool are_alike(const lm_module *a, const lm_module *b) {
    bool alike = a->slot_count == b->slot_count;
    for (int i = 0; alike && i < a->slot_count; i++)
        alike = slots_are_alike(a->slots[i], b->slots[i]);
    return alike;
}

static int64_t bytes_of_all_copies(const lm_slot *slot) {
    int64_t bytes = slot->setup->shards->storage.without_masters ? lm_arena_bytes(slot->weight) : 0;
    if (slot->setup->shards->storage.bf16_gradients && slot->parameter->training != LM_FROZEN)
        bytes += lm_arena_bytes(slot->weight);
    for (const lm_state *state = slot->states; state < slot->states + slot->state_count; state++)
        if (state->stored.dtype != state->tensor->dtype) bytes += lm_arena_bytes(*state->tensor);
    return bytes;
}

static bool works_in_open_batches(const lm_optimizer *optimizer) {
    return optimizer->method->refresh || lm_optimizer_carries_in_copies(optimizer);
}

/* A dry run does not show the rare work of a refresh or a merge, so a module that has some may copy all its tensors. */
static int64_t arena_bytes_of(const lm_optimizer *optimizer, const lm_module *module, const dry_run *measured) {
    bool has_rare_work =
        works_in_open_batches(optimizer) && (module->slots[0]->parameter->linear || module->slots[0]->is_target);
    int64_t scratch = 0, all_copies = 0;
    for (int i = 0; i < module->slot_count; i++) {
        scratch += module->slots[i]->scratch_bytes;
        all_copies += bytes_of_all_copies(module->slots[i]);
        has_rare_work = has_rare_work || module->slots[i]->has_rare_work;
    }
    if (has_rare_work) return scratch + all_copies;
    bool keeps_gradient_copy = works_in_open_batches(optimizer) && optimizer->setup.shards->storage.bf16_gradients;
    return scratch + (keeps_gradient_copy ? lm_min(all_copies, measured->open_copy_bytes) : measured->copy_bytes);
}

/* With bf16 storage, only the matrices of one batch are refreshed together. This returns how many of them keep all
 * ranks and threads busy. */
static int64_t refreshes_at_once(const lm_optimizer *optimizer) {
    const lm_device *device = optimizer->model->device;
    if (!works_in_open_batches(optimizer) || optimizer->setup.shards->storage.per_layer) return 1;
    return (int64_t)optimizer->workspace.replicas.count * (device->batch_bytes > 0 ? 1 : device->threads);
}

/* The arena must hold the neediest module, and more than all that are stepped together would be of no use. Refreshes
 * get more, up to what fp32 copies of the largest tensor and its state would take. */
static int64_t measure_arena(lm_optimizer *optimizer, int64_t batch_bytes) {
    dry_run *runs = lm_alloc(optimizer->module_count, sizeof *runs), *runs_end = runs;
    int64_t neediest = 0, largest_copies = 0, together = 0, most_together = 0;
    int last_unit = 0;
    for (lm_module *module = optimizer->modules; module < optimizer->modules + optimizer->module_count; module++) {
        const lm_slot *first = module->slots[0];
        dry_run *measured = runs;
        while (measured < runs_end && !are_alike(measured->module, module))
            measured++;
        if (measured == runs_end) *runs_end++ = run_dry(optimizer, module);
        if (optimizer->setup.shards->storage.per_layer && first->parameter->unit->index != last_unit) together = 0;
        last_unit = first->parameter->unit->index;
        module->arena_bytes = arena_bytes_of(optimizer, module, measured);
        largest_copies = lm_max(largest_copies, bytes_of_all_copies(first));
        neediest = lm_max(neediest, module->arena_bytes);
        together += module->arena_bytes;
        most_together = lm_max(most_together, together);
        optimizer->shared_bytes += measured->shared_bytes;
    }
    free(runs);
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
