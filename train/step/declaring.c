/* Turns what a method declares into planned memory, for the rows that this rank holds. */
#include <stdlib.h>

#include "common/base/memory.h"
#include "train/step/optimizer.h"

void lm_declare_state(lm_slot *slot, lm_tensor *tensor, const char *name, lm_dtype dtype, int64_t rows, int64_t cols) {
    assert(slot->state_count < LM_MAX_STATES);
    *tensor = (lm_tensor){NULL, dtype, rows, cols, lm_aligned(cols)};
    slot->states[slot->state_count++] = (lm_state){
        .name = name, .tensor = tensor, .stored = *tensor, .keeps_dtype = dtype != LM_F32 || rows * cols == 1};
}

void lm_declare_moment(lm_slot *slot, lm_tensor *tensor, const char *name, lm_dtype dtype, int64_t rows, int64_t cols) {
    lm_declare_state(slot, tensor, name, dtype, rows, cols);
    slot->states[slot->state_count - 1].is_moment = true;
}

void lm_declare_scales(lm_slot *slot, lm_tensor *tensor, const char *name, int64_t count) {
    lm_declare_moment(slot, tensor, name, LM_F32, 1, count);
    slot->states[slot->state_count - 1].keeps_dtype = true;
}

void lm_declare_scratch(const lm_setup *setup, lm_tensor *tensor, int64_t rows, int64_t cols) {
    lm_workspace_add(setup->workspace, tensor, LM_F32, rows, cols);
}

static bool is_target(const lm_parameter *p, const lm_linear_config *layers) {
    bool regular_b = p->part == LM_PART_B && layers->form == LM_LAYERS_SLTRAIN;
    return p->linear && p->part <= LM_PART_B && !regular_b && !p->frozen;
}

static void declare_slot(lm_slot *slot, const lm_method *method, const lm_setup *setup, const lm_parameter *p,
                         int64_t rows) {
    lm_region region = p->slice.region;
    *slot = (lm_slot){.setup = setup,
                      .parameter = p,
                      .is_target = is_target(p, &setup->model->config.linear),
                      .weight = {NULL, LM_F32, rows, region.cols, region.stride}};
    if (p->frozen || rows == 0) return;
    slot->own = lm_alloc(1, method->own_bytes);
    method->declare(slot);
    slot->scratch_bytes = lm_workspace_take_scratch_bytes(setup->workspace);
    for (int i = 0; i < slot->state_count; i++) {
        uintptr_t offset = (uintptr_t)slot->states[i].tensor - (uintptr_t)slot->own;
        assert(offset < method->own_bytes && "a state's tensor lies in slot->own, whose size is own_bytes");
    }
}

static void declare_outlines(lm_optimizer *optimizer) {
    const lm_parameters *parameters = &optimizer->model->parameters;
    lm_plan unused = {0};
    lm_workspace workspace;
    lm_workspace_open(&workspace, optimizer->model->device, false);
    lm_setup setup = optimizer->setup;
    setup.plan = &unused;
    setup.workspace = &workspace;
    for (int i = 0; i < parameters->count; i++) {
        declare_slot(&optimizer->outlines[i], optimizer->method, &setup, &parameters->list[i],
                     parameters->list[i].slice.region.rows);
        optimizer->outlines[i].setup = &optimizer->setup;
    }
    lm_workspace_close(&workspace);
    lm_plan_free(&unused);
}

static void hold_module(lm_optimizer *optimizer, const lm_parameter *first) {
    for (int part = 0; part < (first->linear ? LM_PARTS : 1); part++) {
        const lm_parameter *p = first->linear ? first->linear->parts[part] : first;
        if (p) optimizer->held[optimizer->held_count++] = &optimizer->slots[p - optimizer->model->parameters.list];
    }
}

static void plan_states(lm_slot *slot, const lm_setup *setup) {
    slot->first_buffer =
        lm_recorder_add_buffers(&setup->workspace->recorder, LM_SLOT_MODEL_BUFFERS + slot->state_count);
    for (lm_state *state = slot->states; state < slot->states + slot->state_count; state++)
        lm_plan_add(setup->plan, &state->stored, LM_MEMORY_OPTIMIZER, lm_stored_dtype(state, setup), state->stored.rows,
                    state->stored.cols);
}

lm_status lm_optimizer_declare(lm_optimizer *optimizer, lm_plan *plan, lm_model *model, lm_setup setup, lm_error *err) {
    const lm_method *method = optimizer->method;
    const lm_parameter *list = model->parameters.list;
    int count = model->parameters.count;
    setup.options = &optimizer->options;
    setup.model = optimizer->model = model;
    setup.plan = plan;
    setup.workspace = &optimizer->workspace;
    optimizer->setup = setup;
    lm_workspace_open(&optimizer->workspace, model->device,
                      model->storage.sharding == LM_SHARD_NONE && model->device->comm->world_size > 1);
    if (method->check) LM_TRY(method->check(&optimizer->setup, err));

    optimizer->slots = lm_alloc(count, sizeof *optimizer->slots);
    optimizer->outlines = lm_alloc(count, sizeof *optimizer->outlines);
    optimizer->held = (lm_slot **)lm_alloc(count, sizeof(lm_slot *));
    declare_outlines(optimizer);
    for (int i = 0; i < count; i++)
        declare_slot(&optimizer->slots[i], method, &optimizer->setup, &list[i],
                     lm_held_rows(model, &list[i], model->device->comm->rank).count);
    for (int i = 0; i < count; i++)
        if (optimizer->slots[i].weight.rows > 0 && lm_first_in_module(&list[i]) == &list[i])
            hold_module(optimizer, &list[i]);
    for (int i = 0; i < optimizer->held_count; i++)
        plan_states(optimizer->held[i], &optimizer->setup);
    return LM_OK;
}

void lm_optimizer_expect_rare_work(const lm_optimizer *optimizer, lm_slot *slot) {
    slot->scratch_bytes = lm_max(slot->scratch_bytes, lm_workspace_take_scratch_bytes(optimizer->setup.workspace));
    slot->has_rare_work = true;
}

void lm_optimizer_free(lm_optimizer *optimizer) {
    for (int i = 0; optimizer->slots && i < optimizer->model->parameters.count; i++) {
        free(optimizer->slots[i].own);
        free(optimizer->outlines[i].own);
    }
    free(optimizer->slots);
    free(optimizer->outlines);
    free((void *)optimizer->held);
    lm_workspace_close(&optimizer->workspace);
    *optimizer = (lm_optimizer){.options = optimizer->options, .method = optimizer->method};
}

/* Where a parameter is split, a state has an entry for each of its elements, or one for each grain. */
lm_interval lm_state_span(const lm_optimizer *optimizer, int parameter, int state, int rank) {
    const lm_model *model = optimizer->model;
    const lm_slot *outline = &optimizer->outlines[parameter];
    lm_tensor weight = outline->weight, whole = outline->states[state].stored;
    lm_interval rows = lm_held_rows(model, outline->parameter, rank);
    int64_t entries = whole.rows * whole.cols;
    if (rows.count == 0 || rows.count == weight.rows) return (lm_interval){0, rows.count > 0 ? entries : 0};
    int64_t grain = entries == weight.rows * weight.cols ? 1 : model->storage.split_grain;
    assert(entries == lm_ceil_div(weight.rows * weight.cols, grain));
    return (lm_interval){rows.first * weight.cols / grain, lm_ceil_div(rows.count * weight.cols, grain)};
}
