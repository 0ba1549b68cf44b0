/* This file takes one optimizer step. It binds the slots' tensors to the recorder, calls the method's hooks for each
 * slot, and has the recorded calls run in batches. step_modules is the heart of it. */
#include "train/step/optimizer.h"

#include <math.h>

#include "common/base/log.h"
#include "kernels/random.h"
#include "train/step/batching.h"
#include "train/step/method_log.h"

typedef struct {
    const lm_module *first, *end;
} module_range;

static module_range modules_of(const lm_optimizer *optimizer, lm_interval units) {
    module_range range = {optimizer->modules, optimizer->modules + optimizer->module_count};
    while (range.first < range.end && range.first->slots[0]->parameter->unit->index < units.first)
        range.first++;
    while (range.first < range.end && range.end[-1].slots[0]->parameter->unit->index >= units.first + units.count)
        range.end--;
    return range;
}

/* Most steps, and most changes to a second moment, are below half of the spacing of bf16 or of 8-bit codes, and
 * rounding to the nearest would lose them. `stream` is 0 for the weight, and 1 + i for state i. */
static lm_rounding stochastic_rounding(const lm_slot *slot, const lm_step *step, lm_tensor stored, int stream) {
    const lm_model *model = step->setup->model;
    if (stored.dtype != LM_BF16 && stored.dtype != LM_U8) return (lm_rounding){0};
    uint64_t key = lm_update_key(model->seed, LM_RANDOM_ROUNDING, slot->parameter->name, step->update);
    lm_interval rows = lm_local_rows(step->setup->shards, slot->parameter);
    int64_t entries_of_a_row = stored.rows * stored.cols / rows.count;
    return (lm_rounding){true, lm_random_bits(lm_random_bits(key, step->phase), (uint64_t)stream),
                         rows.first * entries_of_a_row};
}

typedef struct {
    lm_tensor weight, gradient, rounded;
} model_tensors;

/* A dry run comes before there is any memory, so it has only the shapes. */
static model_tensors tensors_of(const lm_slot *slot, const lm_step *step) {
    const lm_model *model = step->setup->model;
    const lm_shards *shards = step->setup->shards;
    const lm_parameter *p = slot->parameter;
    model_tensors t = {slot->weight, slot->weight, slot->weight};
    if (step->is_dry_run) {
        t.weight.dtype = shards->storage.without_masters ? model->dtype : LM_F32;
        t.gradient.dtype = lm_shards_gradient_dtype(shards);
        t.rounded.dtype = model->dtype;
        t.weight.data = NULL;
    } else {
        t = (model_tensors){lm_local_stored_weight(shards, p), lm_local_gradient(shards, p),
                            lm_local_weight(shards, p)};
    }
    if (!lm_shards_have_masters(shards)) t.rounded = (lm_tensor){0};
    return t;
}

/* This gives the slot the handles through which the method sees its tensors in step->phase. */
static void bind_slot(lm_slot *slot, const lm_step *step) {
    lm_recorder *recorder = &step->workspace->recorder;
    const lm_rounding nearest = {0};
    model_tensors t = tensors_of(slot, step);
    int buffer = slot->first_buffer;
    slot->weight = lm_recorder_bind(recorder, buffer++, t.weight, LM_F32, stochastic_rounding(slot, step, t.weight, 0));
    slot->raw_gradient = lm_recorder_bind(recorder, buffer++, t.gradient, LM_F32, nearest);
    slot->stale_copy = lm_recorder_bind(recorder, buffer++, t.rounded, t.rounded.dtype, nearest);
    buffer = slot->first_buffer + LM_SLOT_MODEL_BUFFERS;
    slot->gradient_is_projected = slot->parameter->bases != NULL;
    for (int i = 0; i < slot->state_count; i++) {
        lm_state *state = &slot->states[i];
        if (state->lies_in_gradient) state->stored = t.gradient;
        bool takes_small_steps = state->is_moment || state->is_evaluation_weight;
        lm_rounding rounding = takes_small_steps ? stochastic_rounding(slot, step, state->stored, i + 1) : nearest;
        *state->tensor = lm_recorder_bind(recorder, buffer++, state->stored, state->tensor->dtype, rounding);
    }
}

static void begin_phase(module_range modules, lm_step *step, lm_phase phase) {
    step->phase = phase;
    for (const lm_module *module = modules.first; module < modules.end; module++)
        for (int i = 0; i < module->slot_count; i++)
            bind_slot(module->slots[i], step);
}

static void set_learning_rate(lm_step *step, const lm_optimizer_options *options, double schedule_factor) {
    step->options = options;
    step->schedule_factor = schedule_factor;
    step->lr = step->setup->schedule->lr * schedule_factor;
    step->decay = 1 - step->lr * options->weight_decay;
}

/* During the call, the step has the learning rate and the weight decay of the slot's parameter groups. */
static void call_for_slot(lm_slot_work *work, lm_slot *slot, lm_step *step, const void *context) {
    const lm_optimizer_options *common = step->options;
    double schedule_factor = step->schedule_factor;
    lm_optimizer_options own = *common;
    own.weight_decay = slot->weight_decay;
    set_learning_rate(step, &own, schedule_factor * slot->lr_scale);
    work(slot, step, context);
    set_learning_rate(step, common, schedule_factor);
}

/* This records `work` for every slot. The calls run when the arena is full, and at the latest
 * in lm_workspace_finish. */
static void record(module_range modules, lm_step *step, lm_slot_work *work, const void *context) {
    for (const lm_module *module = modules.first; module < modules.end; module++) {
        for (int i = 0; i < module->slot_count; i++)
            call_for_slot(work, module->slots[i], step, context);
        lm_batching_end_module(&step->workspace->recorder);
    }
}

/* This rounds each changed master weight into the model's 16-bit copy, unless the method has done so. */
static void end_phase(module_range modules, lm_step *step) {
    lm_recorder *recorder = &step->workspace->recorder;
    for (const lm_module *module = modules.first; module < modules.end; module++)
        for (int i = 0; i < module->slot_count; i++) {
            lm_tensor weight = module->slots[i]->weight, rounded = lm_slot_take_rounded(module->slots[i]);
            if (rounded.data && lm_recorder_was_written(recorder, weight))
                LM_COMPUTE(step->device, "rounded = weight", rounded, weight);
        }
    lm_batching_flush(recorder);
}

static bool refresh_is_due(const lm_method *method, const lm_slot *slot, const lm_step *step) {
    if (step->has_projected && slot->projection_scratch[0].data) return false;
    return method->refresh && !lm_is_frozen(slot->parameter) && method->refresh_is_due(slot, step);
}

static bool any_refresh_is_due(const lm_method *method, module_range modules, const lm_step *step) {
    for (const lm_module *module = modules.first; module < modules.end; module++)
        for (int i = 0; i < module->slot_count; i++)
            if (refresh_is_due(method, module->slots[i], step)) return true;
    return false;
}

static void refresh_slot(lm_slot *slot, lm_step *step, const void *method) {
    if (refresh_is_due(method, slot, step)) ((const lm_method *)method)->refresh(slot, step);
}

static void precondition_slot(lm_slot *slot, lm_step *step, const void *method) {
    if (!lm_is_frozen(slot->parameter)) ((const lm_method *)method)->precondition(slot, step);
}

static void update_slot(lm_slot *slot, lm_step *step, const void *method) {
    if (!lm_is_frozen(slot->parameter)) ((const lm_method *)method)->update(slot, step);
}

/* The device is idle before the first refresh, since the gradient norm has just been read from it. */
static void timed_refresh(const lm_optimizer *optimizer, lm_step *step, module_range modules, lm_slot_work *work) {
    lm_device *device = optimizer->model->device;
    double started = lm_now();
    lm_range_push(device, "refresh", -1);
    record(modules, step, work, optimizer->method);
    lm_workspace_finish(step->workspace);
    device->wait(device);
    lm_range_pop(device);
    step->refresh_seconds += lm_now() - started;
}

/* `precondition` has a phase of its own where its results are stored before `update` runs, so that the two hooks round
 * with different draws. */
static void step_modules(const lm_optimizer *optimizer, lm_step *step, module_range modules) {
    const lm_method *method = optimizer->method;
    lm_workspace *workspace = step->workspace;
    bool has_two_phases = method->precondition && !workspace->recorder.keeps_batch_open;
    begin_phase(modules, step, has_two_phases ? LM_PHASE_PRECONDITION : LM_PHASE_UPDATE);
    if (any_refresh_is_due(method, modules, step)) timed_refresh(optimizer, step, modules, refresh_slot);
    if (method->precondition) {
        record(modules, step, precondition_slot, method);
        step->shared_bytes += lm_workspace_finish(workspace);
    }
    if (has_two_phases) {
        end_phase(modules, step);
        begin_phase(modules, step, LM_PHASE_UPDATE);
    }
    record(modules, step, update_slot, method);
    workspace->recorder.keeps_batch_open = false;
    lm_workspace_finish(workspace);
    end_phase(modules, step);
}

/* This returns the leading modules that fit the arena together, and at least one. */
static module_range modules_that_fit(module_range modules, int64_t arena_bytes) {
    module_range fitting = {modules.first, modules.first + 1};
    int64_t bytes = modules.first->arena_bytes;
    while (fitting.end < modules.end && bytes + fitting.end->arena_bytes <= arena_bytes)
        bytes += fitting.end++->arena_bytes;
    return fitting;
}

/* Under sharding, each rank knows only about its own slots. */
static double max_over_shards(const lm_shards *shards, double value) {
    if (shards->storage.sharding != LM_SHARD_NONE)
        lm_comm_all_reduce(shards->model->device->comm, &value, 1, LM_F64, LM_REDUCE_MAX);
    return value;
}

static lm_step step_at(lm_optimizer *optimizer, int64_t step_number, double schedule_factor) {
    lm_step step = {.device = optimizer->workspace.device,
                    .setup = &optimizer->setup,
                    .workspace = &optimizer->workspace,
                    .slots = optimizer->slots,
                    .update = step_number};
    set_learning_rate(&step, &optimizer->options, schedule_factor);
    return step;
}

lm_step lm_optimizer_begin(lm_optimizer *optimizer, int64_t step_number) {
    const lm_method *method = optimizer->method;
    lm_model *model = optimizer->model;
    const lm_schedule *schedule = optimizer->setup.schedule;
    double factor = lm_method_schedule_factor(method, schedule, step_number);
    lm_step step = step_at(optimizer, step_number, factor);
    module_range all = modules_of(optimizer, lm_all_units(model));
    step.refreshes =
        method->refresh && max_over_shards(optimizer->setup.shards, any_refresh_is_due(method, all, &step)) > 0;
    lm_request_gradients(optimizer, step.refreshes);
    return step;
}

static bool stores_bf16(const lm_optimizer *optimizer) {
    const lm_storage *storage = &optimizer->setup.shards->storage;
    return optimizer->setup.bf16_state || storage->without_masters || storage->bf16_gradients;
}

/* A refreshed tensor must reach `update` before it is rounded to bf16. Otherwise two-sided GaLore's projection of that
 * step's gradient, which is diagonal, would have noise beside its diagonal, and Adam would scale that up to full steps.
 * So each batch stays open from its `refresh` to its `update`. */
void lm_optimizer_step(lm_optimizer *optimizer, lm_step *step, lm_interval units, double gradient_scale) {
    lm_recorder *recorder = &optimizer->workspace.recorder;
    module_range modules = modules_of(optimizer, units);
    bool keeps_batches_open = lm_optimizer_carries_in_copies(optimizer) ||
                              (stores_bf16(optimizer) && any_refresh_is_due(optimizer->method, modules, step));
    lm_range_push(optimizer->model->device, "optimizer", -1);
    if (step->log) step->log->gradient_scale = gradient_scale;
    for (const lm_module *module = modules.first; module < modules.end; module++)
        for (int i = 0; i < module->slot_count; i++)
            module->slots[i]->gradient_scale = gradient_scale;
    while (modules.first < modules.end) {
        module_range batch = keeps_batches_open ? modules_that_fit(modules, recorder->arena.cols) : modules;
        recorder->keeps_batch_open = keeps_batches_open;
        step_modules(optimizer, step, batch);
        modules.first = batch.end;
    }
    lm_range_pop(optimizer->model->device);
}

static void refresh_projected_slot(lm_slot *slot, lm_step *step, const void *context) {
    const lm_method *method = context;
    slot->gradient_scale = 1;
    if (slot->projection_scratch[0].data && method->refresh_is_due(slot, step)) method->refresh(slot, step);
}

/* This stores P^T G Q^T. Its stochastic rounding takes the draws that follow those of the slot's states. */
static void project_slot(lm_slot *slot, lm_step *step, const void *pool) {
    const lm_tensor *out = slot->projection_scratch;
    if (!out->data) return;
    lm_device *device = step->device;
    lm_tensor gradient = slot->raw_gradient, stored = lm_gradient_pool_projected(pool, slot->parameter);
    if (slot->left_basis) {
        device->matmul(device, *out, *slot->left_basis, gradient, (lm_product){.transpose_a = true, .alpha = 1});
        gradient = *out++;
    }
    if (slot->right_basis) {
        device->matmul(device, *out, gradient, *slot->right_basis, (lm_product){.transpose_b = true, .alpha = 1});
        gradient = *out;
    }
    lm_tensor projected = lm_recorder_bind(&step->workspace->recorder, slot->first_buffer + LM_PROJECTED_BUFFER, stored,
                                           LM_F32, stochastic_rounding(slot, step, stored, LM_MAX_STATES + 1));
    LM_COMPUTE(device, "projected = gradient", projected, gradient);
}

/* As in lm_optimizer_step, a batch stays open so that a new basis meets its gradient before it is rounded. */
void lm_optimizer_project(lm_optimizer *optimizer, lm_step *step, lm_interval units) {
    lm_recorder *recorder = &optimizer->workspace.recorder;
    module_range modules = modules_of(optimizer, units);
    bool keeps_batches_open = stores_bf16(optimizer) && step->refreshes;
    while (modules.first < modules.end) {
        module_range batch = keeps_batches_open ? modules_that_fit(modules, recorder->arena.cols) : modules;
        recorder->keeps_batch_open = keeps_batches_open;
        begin_phase(batch, step, LM_PHASE_REFRESH);
        if (step->refreshes) timed_refresh(optimizer, step, batch, refresh_projected_slot);
        record(batch, step, project_slot, &optimizer->pool);
        recorder->keeps_batch_open = false;
        lm_workspace_finish(step->workspace);
        end_phase(batch, step);
        modules.first = batch.end;
    }
    step->has_projected = true;
}

void lm_optimizer_end(lm_optimizer *optimizer, lm_step *step) {
    if (step->refreshes) {
        step->refresh_seconds = max_over_shards(optimizer->setup.shards, step->refresh_seconds);
        step->discard_state = max_over_shards(optimizer->setup.shards, step->discard_state) > 0;
        lm_early_projection_publish(optimizer);
    }
    if (step->discard_state) lm_optimizer_discard_state(optimizer, step);
}

void lm_optimizer_for_each(const lm_optimizer *optimizer, lm_step *step, lm_phase phase, lm_slot_work *work,
                           const void *context) {
    module_range modules = modules_of(optimizer, lm_all_units(optimizer->model));
    begin_phase(modules, step, phase);
    record(modules, step, work, context);
    lm_workspace_finish(step->workspace);
    end_phase(modules, step);
}

static lm_tensor evaluation_weight_of(const lm_slot *slot) {
    for (const lm_state *state = slot->states; state < slot->states + slot->state_count; state++)
        if (state->is_evaluation_weight) return *state->tensor;
    return (lm_tensor){0};
}

static void init_evaluation_weight(lm_slot *slot, lm_step *step, const void *unused) {
    (void)unused;
    lm_tensor w = slot->weight, x = evaluation_weight_of(slot);
    if (x.data) LM_COMPUTE(step->device, "x = w", x, w);
}

/* The two have one stored type, and rounding, stochastic or not, leaves a value of that type as it is. */
static void swap_weight(lm_slot *slot, lm_step *step, const void *unused) {
    (void)unused;
    lm_tensor w = slot->weight, rounded = lm_slot_take_rounded(slot), x = evaluation_weight_of(slot);
    if (x.data) LM_COMPUTE(step->device, "old = w;  w = x;  x = old;  rounded = w", w, rounded, x);
}

static void for_evaluation_weights(lm_optimizer *optimizer, lm_slot_work *work) {
    lm_step step = step_at(optimizer, 0, 0);
    if (optimizer->has_evaluation_weights)
        lm_optimizer_for_each(optimizer, &step, LM_PHASE_CYCLES, work, optimizer->method);
}

void lm_optimizer_init_evaluation_weights(lm_optimizer *optimizer) {
    for_evaluation_weights(optimizer, init_evaluation_weight);
}

static void derive_evaluation_weight(lm_slot *slot, lm_step *step, const void *method) {
    for (const lm_state *state = slot->states; state < slot->states + slot->state_count; state++)
        if (state->lies_in_gradient) ((const lm_method *)method)->derive_evaluation_weight(slot, step);
}

void lm_optimizer_swap_weights(lm_optimizer *optimizer) {
    if (!optimizer->is_swapped) for_evaluation_weights(optimizer, derive_evaluation_weight);
    optimizer->is_swapped = !optimizer->is_swapped;
    for_evaluation_weights(optimizer, swap_weight);
}

static void discard_slot_state(lm_slot *slot, lm_step *step, const void *unused) {
    for (int i = 0; i < slot->state_count; i++)
        step->device->fill(step->device, *slot->states[i].tensor, 0);
    init_evaluation_weight(slot, step, unused);
    slot->steps = 0;
}

void lm_optimizer_discard_state(const lm_optimizer *optimizer, lm_step *step) {
    lm_optimizer_for_each(optimizer, step, step->phase, discard_slot_state, NULL);
}

void lm_optimizer_record_dry_run(lm_optimizer *optimizer, const lm_module *module, int64_t step_number,
                                 lm_phase phase) {
    const lm_method *method = optimizer->method;
    lm_step step = step_at(optimizer, step_number, 1);
    step.is_dry_run = true;
    begin_phase((module_range){module, module + 1}, &step, phase);
    for (int i = 0; i < module->slot_count; i++) {
        if (phase == LM_PHASE_REFRESH) call_for_slot(refresh_slot, module->slots[i], &step, method);
        if (phase == LM_PHASE_PRECONDITION && method->precondition)
            call_for_slot(precondition_slot, module->slots[i], &step, method);
        if (phase == LM_PHASE_UPDATE) call_for_slot(update_slot, module->slots[i], &step, method);
    }
}
