/* An owner's parameters are sent in place, in the unit's buffer. On a ring, a broadcast from each owner moves as many
 * bytes as an all-gather of the unit, and a reduce to each owner as many as a reduce-scatter, but no matrix ever has to
 * be put together for its step. */
#include "train/parallel/parallel.h"

#include <stdlib.h>

#include "common/base/memory.h"

/* The next functions list and start the collectives of one unit. */

/* GRADIENTS are in the buffer that is sent, and COMPUTED_GRADIENTS in the one that backward writes. */
typedef enum { COMPUTED_GRADIENTS, GRADIENTS, TRAINED_WEIGHTS, ALL_WEIGHTS } contents;

typedef struct {
    const lm_collective *first;
    int64_t count, payload;
} collective_list;

static bool is_sent(const lm_parameter *p, contents what) {
    return what <= GRADIENTS ? lm_is_computed_whole(p) : what == ALL_WEIGHTS || !lm_is_frozen(p);
}

/* Neighbours with one owner share a collective. The list lasts until the next is made. */
static collective_list list_collectives(lm_parallel *parallel, int index, contents what) {
    const lm_shards *shards = parallel->shards;
    const lm_unit *unit = &parallel->model->parameters.units[index];
    lm_tensor buffer = what <= GRADIENTS ? unit->gradients : unit->weights;
    if (what == GRADIENTS) buffer = lm_sent_gradients(shards, unit);
    /* Gradients are all-reduced without sharding, and otherwise reduced to their owner. */
    lm_collective_kind reduction = shards->storage.sharding == LM_SHARD_NONE ? LM_ALL_REDUCE : LM_REDUCE;
    lm_collective_kind kind = what == GRADIENTS ? reduction : LM_BROADCAST;
    lm_collective *list = parallel->collectives;
    int64_t count = 0, end = -1, elements = 0;
    for (const lm_parameter *p = unit->first; p < unit->end; p++) {
        if (!is_sent(p, what)) continue;
        lm_interval owners = lm_owning_ranks(shards, p);
        for (int root = (int)owners.first; root < owners.first + owners.count; root++) {
            lm_interval span = (what <= GRADIENTS ? lm_owned_gradient_elements : lm_owned_elements)(shards, p, root);
            if (span.count == 0) continue;
            if (what == GRADIENTS) span.first += lm_sent_gradient_shift(shards, p);
            elements += span.count;
            if (span.first == end && list[count - 1].root == root) {
                int64_t before = list[--count].x.cols;
                span = (lm_interval){span.first - before, span.count + before};
            }
            /* While a run is only planned, the buffer has no memory to point into. */
            lm_tensor x = buffer.data ? lm_cols(buffer, span.first, span.count) : (lm_tensor){.cols = span.count};
            list[count++] = (lm_collective){kind, root, x, lm_shards_group(shards)};
            end = span.first + span.count;
        }
    }
    return (collective_list){list, count, elements * lm_dtype_bytes(buffer.dtype) * (kind == LM_ALL_REDUCE ? 2 : 1)};
}

static int64_t start_collectives(lm_parallel *parallel, int unit, contents what) {
    lm_device *device = parallel->model->device;
    collective_list list = list_collectives(parallel, unit, what);
    parallel->payload.in_group += list.payload;
    return device->start_collectives(device, list.first, list.count);
}

/* The weights are all-gathered once a step under ZeRO-1, and under full sharding ahead of each use. */

static void all_gather(lm_parallel *parallel, int index) {
    const lm_shards *shards = parallel->shards;
    lm_device *device = parallel->model->device;
    const lm_unit *unit = &parallel->model->parameters.units[index];
    int *gathered = &parallel->gathered[lm_shards_unit_buffer(shards, index)];
    if (*gathered == index) return;
    *gathered = index;
    lm_formula_list copies = {.device = device};
    for (const lm_parameter *p = unit->first; p < unit->end; p++) {
        lm_interval span = lm_owned_elements(shards, p, device->comm->rank);
        if (span.count == 0) continue;
        lm_tensor in_unit = lm_cols(unit->weights, span.first, span.count),
                  local = lm_local_shard_of(shards, p)->weight;
        LM_LIST_FORMULA(&copies, "in_unit = local", in_unit, local);
    }
    lm_formula_list_run(&copies);
    parallel->weight_handles[index] = start_collectives(parallel, index, ALL_WEIGHTS);
}

/* This makes the unit's weights ready for the pass, and prefetches those of `next`, unless that is -1. */
static void wait_for_weights(lm_parallel *parallel, int unit, int next) {
    const lm_shards *shards = parallel->shards;
    lm_device *device = parallel->model->device;
    if (shards->storage.sharding == LM_SHARD_FULL) {
        all_gather(parallel, unit);
        if (next >= 0 && lm_shards_unit_buffer(shards, next) != lm_shards_unit_buffer(shards, unit))
            all_gather(parallel, next);
    }
    device->wait_collectives(device, parallel->weight_handles[unit]);
    parallel->weight_handles[unit] = 0;
}

static contents published_contents(const lm_parallel *parallel) {
    return parallel->publishes_frozen ? ALL_WEIGHTS : TRAINED_WEIGHTS;
}

/* The weights start only when a pass or lm_parallel_settle needs them. On a slow link, each of the small all-reduces
 * between two steps would otherwise wait behind them, while nothing is computed. */
void lm_parallel_publish_weights(lm_parallel *parallel, bool frozen_too) {
    if (parallel->shards->storage.sharding != LM_SHARD_OPTIMIZER) return;
    parallel->publishes_frozen = frozen_too || (parallel->must_publish && parallel->publishes_frozen);
    parallel->must_publish = true;
    for (int unit = 0; unit < parallel->model->parameters.unit_count; unit++)
        parallel->payload.in_group += list_collectives(parallel, unit, published_contents(parallel)).payload;
}

static void start_publishing(lm_parallel *parallel) {
    lm_device *device = parallel->model->device;
    for (int unit = 0; parallel->must_publish && unit < parallel->model->parameters.unit_count; unit++) {
        collective_list list = list_collectives(parallel, unit, published_contents(parallel));
        parallel->weight_handles[unit] = device->start_collectives(device, list.first, list.count);
    }
    parallel->must_publish = false;
}

void lm_parallel_settle(lm_parallel *parallel) {
    lm_device *device = parallel->model->device;
    start_publishing(parallel);
    int64_t last = parallel->weight_handles[parallel->model->parameters.unit_count - 1];
    if (last > 0) device->wait_collectives(device, last);
}

/* One unit's gradient is reduced while the next one's is computed. Where the model's whole gradient
 * is kept, the micro-batches accumulate in place and only the last one is reduced. */

/* The last micro-batch's reduction then sends all that the rank has accumulated. Under hybrid sharding that leaves the
 * group's whole sum with the owner, so the groups sum with each other only once a step. */
static bool hands_back(const lm_parallel *parallel) {
    return parallel->is_last_batch && parallel->at.micro_batch > 0 &&
           (!lm_shards_split_gradients(parallel->shards) || lm_shards_are_hybrid(parallel->shards));
}

/* This follows the unit's reduce in the shard group, and sums in place what this rank has got from it. */
static int64_t start_sum_across_groups(lm_parallel *parallel, int unit) {
    lm_device *device = parallel->model->device;
    collective_list list = list_collectives(parallel, unit, GRADIENTS);
    int64_t count = 0;
    for (int64_t i = 0; i < list.count; i++)
        if (list.first[i].root == device->comm->rank % parallel->shards->storage.group_size)
            parallel->collectives[count++] = (lm_collective){LM_ALL_REDUCE, 0, list.first[i].x, LM_REPLICA_GROUP};
    parallel->payload.across_groups += 2 * list.payload;
    return device->start_collectives(device, parallel->collectives, count);
}

/* The blocks and the head are summed in one launch, while the embedding's gradient is in flight. */
static void add_to_gradient_norm(const lm_parallel *parallel, const lm_unit *unit) {
    const lm_model *model = parallel->model;
    const lm_shards *shards = parallel->shards;
    bool is_alone = shards->storage.per_layer || parallel->window.at_pause || unit->index == 0;
    if ((!is_alone && unit->index > 1) || lm_shards_replica(shards) > 0) return;
    const lm_parameter *end = is_alone ? unit->end : model->parameters.list + model->parameters.count;
    int64_t count = 0;
    for (const lm_parameter *p = unit->first; p < end; p++)
        if (p->requires_grad && lm_local_rows(shards, p).count > 0)
            parallel->sum_jobs[count++] =
                lm_accumulator_gradient_job(&model->accumulator, p, lm_local_gradient(shards, p));
    model->device->add_sums(model->device, parallel->sum_jobs, count);
}

void lm_parallel_step(lm_parallel *parallel, lm_step *step, lm_interval units, double gradient_scale) {
    lm_inspector_before_update(parallel->inspector, units);
    lm_optimizer_step(parallel->optimizer, step, units, gradient_scale);
    lm_inspector_after_update(parallel->inspector, units);
}

/* This is the one wait for the device that a unit costs. A sum that is not finite stays so for the rest of the pass. */
static void step_if_finite(lm_parallel *parallel, int unit) {
    if (!lm_accumulator_is_finite(&parallel->model->accumulator)) return;
    lm_parallel_step(parallel, parallel->step, (lm_interval){unit, 1}, 1);
    parallel->stepped_units++;
}

static bool has_unit(lm_interval units, int unit) {
    return unit >= units.first && unit < units.first + units.count;
}

static void finish_reductions(lm_parallel *parallel, int lowest) {
    const lm_model *model = parallel->model;
    while (parallel->unfinished > lowest) {
        const lm_unit *unit = &model->parameters.units[--parallel->unfinished];
        model->device->wait_collectives(model->device, parallel->gradient_handles[unit->index]);
        if (!has_unit(parallel->window.units, unit->index)) continue;
        lm_accumulation_receive(parallel->shards, unit, parallel->at,
                                parallel->at.micro_batch > 0 && !hands_back(parallel));
        if (parallel->is_last_batch) add_to_gradient_norm(parallel, unit);
        if (parallel->is_last_batch) lm_inspector_see_gradients(parallel->inspector, unit);
        if (parallel->shards->storage.per_layer && parallel->step) step_if_finite(parallel, unit->index);
    }
}

/* This frees the unit's gradient buffer from its last user, and zeroes it if backward needs that. */
static void prepare_gradients(lm_parallel *parallel, int unit) {
    const lm_shards *shards = parallel->shards;
    lm_device *device = parallel->model->device;
    bool reuses = lm_shards_reuse_gradient_buffers(shards) || shards->storage.reduces_bf16;
    for (int other = parallel->unstarted; reuses && other < parallel->unfinished; other++)
        if (lm_shards_unit_buffer(shards, other) == lm_shards_unit_buffer(shards, unit))
            finish_reductions(parallel, other);
    if (!lm_backward_needs_zeros(parallel->model, unit)) return;
    if (parallel->model->pass.batch.count == 0)
        lm_accumulation_skip_strips(shards, &parallel->model->parameters.units[unit], parallel->at);
    collective_list list = list_collectives(parallel, unit, COMPUTED_GRADIENTS);
    for (int64_t i = 0; i < list.count; i++)
        device->fill(device, list.first[i].x, 0);
}

/* The model calls the next four functions as its hooks. */

static void take_strip(void *context, lm_strip strip) {
    const lm_parallel *parallel = context;
    lm_accumulation_keep_strip(parallel->shards, strip, parallel->at);
}

static void before_forward(void *context, int unit) {
    lm_parallel *parallel = context;
    start_publishing(parallel);
    for (int buffer = 0; unit == 0 && buffer < LM_UNIT_BUFFERS; buffer++)
        parallel->gathered[buffer] = -1;
    wait_for_weights(parallel, unit, unit + 1 < parallel->model->parameters.unit_count ? unit + 1 : -1);
}

/* The embedding's backward pass reads no weight, and a tied head uses the embedding's gradient from the start. */
static void before_backward(void *context, int unit) {
    lm_parallel *parallel = context;
    bool tied = parallel->model->config.tie_word_embeddings;
    if (unit > 0) wait_for_weights(parallel, unit, unit > lm_max(1, parallel->window.units.first) ? unit - 1 : -1);
    if (unit > 0 || !tied) prepare_gradients(parallel, unit);
    if (unit == parallel->model->parameters.unit_count - 1 && tied) prepare_gradients(parallel, 0);
}

/* The all-reduce of a unit's gradients, or under sharding their reduce-scatter, starts here. */
static void after_backward(void *context, int unit) {
    lm_parallel *parallel = context;
    const lm_shards *shards = parallel->shards;
    const lm_unit *finished = &parallel->model->parameters.units[unit];
    if (!parallel->is_last_batch && !lm_shards_split_gradients(shards)) {
        lm_accumulation_keep(shards, finished, parallel->at);
        return;
    }
    if (hands_back(parallel)) lm_accumulation_hand_back(shards, finished);
    lm_accumulation_prepare_sending(shards, finished, parallel->at);
    parallel->gradient_handles[unit] = start_collectives(parallel, unit, GRADIENTS);
    if (parallel->is_last_batch && lm_shards_are_hybrid(shards))
        parallel->gradient_handles[unit] = start_sum_across_groups(parallel, unit);
    parallel->unstarted = unit;
    lm_window *window = &parallel->window;
    if (!window->at_pause || !parallel->is_last_batch || unit != window->pause_after) return;
    finish_reductions(parallel, unit);
    window->pause_after = window->at_pause(window->context);
}

void lm_parallel_open(lm_parallel *parallel, lm_optimizer *optimizer, lm_inspector *inspector) {
    const lm_shards *shards = optimizer->setup.shards;
    lm_model *model = shards->model;
    int units = model->parameters.unit_count, count = model->parameters.count;
    *parallel =
        (lm_parallel){.model = model,
                      .shards = shards,
                      .optimizer = optimizer,
                      .inspector = inspector,
                      .window = {lm_all_units(model)},
                      .collectives = lm_alloc((int64_t)count + model->device->comm->world_size, sizeof(lm_collective)),
                      .sum_jobs = lm_alloc(count, sizeof(lm_sum_job)),
                      .weight_handles = lm_alloc(units, sizeof(int64_t)),
                      .gradient_handles = lm_alloc(units, sizeof(int64_t))};
    model->hooks = (lm_hooks){parallel, before_forward, before_backward, after_backward};
    model->pass.strip_sink = (lm_strip_sink){parallel, take_strip};
}

void lm_parallel_close(lm_parallel *parallel) {
    parallel->must_publish = false;
    if (parallel->model) lm_parallel_settle(parallel);
    free(parallel->collectives);
    free(parallel->sum_jobs);
    free(parallel->weight_handles);
    free(parallel->gradient_handles);
    *parallel = (lm_parallel){0};
}

/* Windows serve only dense layers, in which exactly what is trained needs a gradient. */
static void limit_backward(const lm_parallel *parallel, lm_interval units) {
    lm_model *model = parallel->model;
    model->lowest_backward_unit = (int)units.first;
    for (int i = 0; i < model->parameters.count && parallel->window.at_pause; i++) {
        lm_parameter *p = &model->parameters.list[i];
        p->requires_grad = !lm_is_frozen(p) && has_unit(units, p->unit->index);
    }
}

lm_status lm_parallel_run_passes(lm_parallel *parallel, const lm_feed *feed, lm_step *step, double loss_scale,
                                 lm_error *err) {
    const lm_global_batch *global = &feed->global;
    /* Every target weighs the same, whichever rank and micro-batch it falls in. */
    float weight = (float)(loss_scale / (double)lm_max(1, global->targets));
    lm_status status = LM_OK;
    assert(global->micro_batches == 1 || !parallel->shards->storage.per_layer);
    parallel->step = step;
    parallel->stepped_units = 0;
    for (int64_t index = 0; index < global->micro_batches; index++) {
        lm_batch batch = index == 0 ? feed->first : (lm_batch){0};
        if (index > 0 && !status) status = lm_loader_read(feed->loader, &batch, index, err);
        if (status) parallel->lacks_data = true;
        parallel->at.micro_batch = index;
        parallel->is_last_batch = index + 1 == global->micro_batches;
        parallel->unstarted = parallel->unfinished = parallel->model->parameters.unit_count;
        lm_forward(parallel->model, &batch, LM_TRAIN);
        limit_backward(parallel, parallel->window.units);
        lm_backward(parallel->model, weight, index > 0 && !lm_shards_reuse_gradient_buffers(parallel->shards));
        finish_reductions(parallel, parallel->unstarted);
        limit_backward(parallel, lm_all_units(parallel->model));
    }
    parallel->step = NULL;
    return status;
}

/* The remaining functions count the bytes that the collectives send. */

/* Under hybrid sharding each shard has a ring of replicas of its own, which also carries the shared results. */
lm_bytes_sent lm_parallel_sent_by_a_rank(const lm_parallel *parallel, lm_payload payload, int64_t shared_bytes) {
    const lm_shards *shards = parallel->shards;
    if (!lm_shards_are_hybrid(shards)) {
        int64_t all = payload.in_group + shared_bytes;
        return (lm_bytes_sent){all - all / parallel->model->device->comm->world_size};
    }
    int64_t size = shards->storage.group_size, own = payload.across_groups / size + shared_bytes;
    return (lm_bytes_sent){payload.in_group - payload.in_group / size, own - own / lm_shards_replica_count(shards)};
}

int64_t lm_parallel_bytes_just_sent(const lm_parallel *parallel, const lm_step *step) {
    lm_bytes_sent sent = lm_parallel_sent_by_a_rank(parallel, parallel->payload, step->shared_bytes);
    return sent.in_group + sent.across_groups;
}

/* Under full sharding a pass gathers a block again for backward, but for the last, which stays beside the head. */
void lm_parallel_add_passes_payload(lm_payload *payload, lm_parallel *parallel, lm_interval units,
                                    int64_t micro_batches) {
    const lm_shards *shards = parallel->shards;
    bool is_full = shards->storage.sharding == LM_SHARD_FULL;
    int64_t gradients = 0, weights = 0, times = is_full ? micro_batches : 1;
    for (int unit = 0; unit < parallel->model->parameters.unit_count; unit++) {
        bool twice = unit >= lm_max(1, units.first) && unit < parallel->model->config.num_hidden_layers;
        if (has_unit(units, unit)) gradients += list_collectives(parallel, unit, GRADIENTS).payload;
        if (is_full) weights += list_collectives(parallel, unit, ALL_WEIGHTS).payload * (twice ? 2 : 1);
    }
    payload->in_group += times * (gradients + weights);
    if (shards->storage.sharding != LM_SHARD_NONE) payload->reduced += times * gradients;
    if (lm_shards_are_hybrid(shards)) payload->across_groups += 2 * gradients;
}

int64_t lm_parallel_publishing_payload(lm_parallel *parallel) {
    if (parallel->shards->storage.sharding != LM_SHARD_OPTIMIZER) return 0;
    contents what = parallel->optimizer->requests_refresh ? ALL_WEIGHTS : TRAINED_WEIGHTS;
    int64_t payload = 0;
    for (int unit = 0; unit < parallel->model->parameters.unit_count; unit++)
        payload += list_collectives(parallel, unit, what).payload;
    return payload;
}
