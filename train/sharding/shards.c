#include "train/sharding/shards.h"

#include <stdlib.h>

#include "common/base/memory.h"

/* Neighbours alternate, so that one is in a collective while the other is in use, and the two large units have the same
 * buffer. A tied embedding serves both ends of a pass, and has its own. */
int lm_shards_unit_buffer(const lm_shards *shards, int unit) {
    const lm_model *model = shards->model;
    if (unit == 0) return model->config.tie_word_embeddings ? 2 : 0;
    return model->device->comm->world_size > 1 ? (model->parameters.unit_count - 1 - unit) % 2 : 0;
}

/* A unit's tensor has memory of its own, unless it reuses `buffer`. */
static void plan_unit(lm_plan *plan, lm_tensor *tensor, lm_memory_category category, lm_dtype dtype, int64_t elements,
                      lm_arena *buffer) {
    if (!buffer) {
        lm_plan_add(plan, tensor, category, dtype, 1, elements);
        return;
    }
    lm_arena_rewind(buffer);
    lm_arena_add(plan, buffer, tensor, dtype, 1, elements);
}

static bool has_gradient_memory(const lm_parameter *p) {
    return p->training != LM_FROZEN;
}

/* A strip is an eighth of the largest matrix, unless that is too little to keep a device busy. */
enum { STRIPS_OF_LARGEST = 8, FEWEST_STRIP_ELEMENTS = 1 << 20 };

/* A strip can hold 16 rows or 16 columns, whichever are larger. */
static int64_t strip_elements(const lm_parameters *parameters, const lm_parameter *p) {
    int64_t rows = lm_aligned(p->region.rows), cols = lm_aligned(p->region.cols);
    int64_t usual = lm_max(FEWEST_STRIP_ELEMENTS, parameters->largest / STRIPS_OF_LARGEST);
    return lm_min(rows * cols, lm_max(usual, lm_aligned(1) * lm_max(rows, cols)));
}

/* One rank sends nothing, so it needs no unit's gradient whole in fp32. The unit's buffer then has the gradients that
 * backward cannot give in strips, and after them one strip, which all the others reuse. */
static void lay_out_strips(const lm_parameters *parameters, lm_unit *unit) {
    int64_t whole = 0, strip = 0;
    for (lm_parameter *p = unit->first; p < unit->end; p++)
        if (has_gradient_memory(p) && p->backward_may_use_strips) p->strip_elements = strip_elements(parameters, p);
    for (lm_training section = LM_TRAINED; section < LM_FROZEN; section++)
        for (lm_parameter *p = unit->first; p < unit->end; p++) {
            if (p->training != section || p->strip_elements > 0) continue;
            p->gradient_offset = whole;
            whole += lm_extent(p);
        }
    for (lm_parameter *p = unit->first; p < unit->end; p++) {
        if (p->strip_elements > 0) p->gradient_offset = whole;
        strip = lm_max(strip, p->strip_elements);
    }
    unit->gradient_elements = lm_max(1, whole + strip);
}

static void plan_kept_gradient(lm_shards *shards, lm_plan *plan, const lm_parameter *p, int64_t owned) {
    lm_tensor *gradient = &lm_local_shard_of(shards, p)->gradient;
    lm_arena *buffer = &shards->kept_buffers[lm_shards_unit_buffer(shards, p->unit->index)];
    int64_t kept = lm_shards_split_gradients(shards) ? owned : shards->storage.bf16_gradients ? lm_extent(p) : 0;
    if (p == p->unit->first) lm_arena_rewind(buffer);
    if (kept == 0 || !has_gradient_memory(p) || shards->storage.pooled_gradients) return;
    if (!shards->storage.per_layer)
        lm_plan_add(plan, gradient, LM_MEMORY_GRADIENTS, lm_shards_gradient_dtype(shards), 1, kept);
    else if (shards->storage.bf16_gradients)
        lm_arena_add(plan, buffer, gradient, LM_BF16, 1, kept);
}

static void plan_local_shard(lm_shards *shards, lm_plan *plan, const lm_parameter *p) {
    const lm_model *model = shards->model;
    lm_local_shard *local = lm_local_shard_of(shards, p);
    int64_t rows = lm_local_rows(shards, p).count,
            elements = lm_owned_elements(shards, p, model->device->comm->rank).count;
    plan_kept_gradient(shards, plan, p, elements);
    if (rows == 0) return;
    if (lm_shards_have_masters(shards))
        lm_plan_add(plan, &local->master, LM_MEMORY_WEIGHTS, LM_F32, rows, p->region.cols);
    if (shards->storage.sharding != LM_SHARD_FULL) return;
    lm_plan_add(plan, &local->weight, LM_MEMORY_WEIGHTS, model->dtype, 1, elements);
}

void lm_shards_plan(lm_shards *shards, lm_model *model, lm_plan *plan, lm_storage storage) {
    lm_parameters *parameters = &model->parameters;
    if (storage.split_grain == LM_ROW_GRAIN) storage.split_grain = model->config.hidden_size;
    if (storage.sharding == LM_SHARD_NONE) storage.group_size = 1;
    *shards = (lm_shards){model, storage, .local = lm_alloc(parameters->count, sizeof(lm_local_shard))};
    if (storage.sharding != LM_SHARD_NONE)
        shards->owners = lm_assign_owners(parameters, storage.group_size, storage.split_grain);
    if (storage.reduces_bf16) shards->sent_gradients = lm_alloc(parameters->unit_count, sizeof(lm_tensor));
    for (lm_unit *unit = parameters->units; unit < parameters->units + parameters->unit_count; unit++) {
        int buffer = lm_shards_unit_buffer(shards, unit->index);
        if (storage.bf16_gradients && model->device->comm->world_size == 1) lay_out_strips(parameters, unit);
        plan_unit(plan, &unit->weights, LM_MEMORY_WEIGHTS, model->dtype, unit->elements,
                  storage.sharding == LM_SHARD_FULL ? &shards->weight_buffers[buffer] : NULL);
        if (storage.reduces_bf16)
            plan_unit(plan, &shards->sent_gradients[unit->index], LM_MEMORY_BUFFERS, LM_BF16, unit->gradient_elements,
                      &shards->send_buffers[buffer]);
        if (storage.pooled_gradients && !lm_shards_reuse_gradient_buffers(shards)) continue;
        plan_unit(plan, &unit->gradients, LM_MEMORY_GRADIENTS, LM_F32, unit->gradient_elements,
                  lm_shards_reuse_gradient_buffers(shards) ? &shards->gradient_buffers[buffer] : NULL);
    }
    for (int i = 0; i < LM_UNIT_BUFFERS; i++) {
        lm_plan_add_arena(plan, &shards->weight_buffers[i], LM_MEMORY_BUFFERS);
        lm_plan_add_arena(plan, &shards->send_buffers[i], LM_MEMORY_BUFFERS);
        lm_plan_add_arena(plan, &shards->gradient_buffers[i],
                          storage.per_layer || storage.bf16_gradients ? LM_MEMORY_GRADIENTS : LM_MEMORY_BUFFERS);
    }
    for (const lm_parameter *p = parameters->list; p < parameters->list + parameters->count; p++)
        plan_local_shard(shards, plan, p);
    for (int i = 0; i < LM_UNIT_BUFFERS; i++)
        lm_plan_add_arena(plan, &shards->kept_buffers[i], LM_MEMORY_GRADIENTS);
    lm_parameters_plan_buffers(parameters, plan);
}

void lm_shards_free(lm_shards *shards) {
    free(shards->owners);
    free(shards->local);
    free(shards->sent_gradients);
    *shards = (lm_shards){0};
}

/* This gives this rank's rows of `region`: in `own`, or if that is absent, in the unit. */
static lm_tensor local_view(const lm_shards *shards, const lm_parameter *p, lm_region region, lm_tensor own,
                            lm_tensor unit) {
    lm_interval rows = lm_local_rows(shards, p);
    assert(rows.count > 0);
    region.rows = lm_min(region.rows, rows.count);
    region.offset = own.data ? 0 : region.offset + rows.first * region.stride;
    return lm_view(own.data ? own : unit, region);
}

lm_tensor lm_local_weight(const lm_shards *shards, const lm_parameter *p) {
    return local_view(shards, p, p->region, lm_local_shard_of(shards, p)->weight, p->unit->weights);
}

lm_tensor lm_local_gradient(const lm_shards *shards, const lm_parameter *p) {
    if (!has_gradient_memory(p)) return (lm_tensor){0};
    lm_region region = lm_gradient_region(p);
    lm_tensor kept = lm_local_shard_of(shards, p)->gradient;
    if (!kept.data || lm_shards_split_gradients(shards)) return local_view(shards, p, region, kept, p->unit->gradients);
    region.offset = 0;
    return local_view(shards, p, region, (lm_tensor){0}, kept);
}

lm_tensor lm_local_stored_weight(const lm_shards *shards, const lm_parameter *p) {
    return lm_shards_have_masters(shards) ? lm_local_shard_of(shards, p)->master : lm_local_weight(shards, p);
}

static bool owns_rows(const void *context, const lm_parameter *p) {
    return lm_local_rows(context, p).count > 0;
}

/* A parameter that is split is drawn whole, where its gradient will be. */
static void draw(const void *context, const lm_parameter *p, lm_init init) {
    const lm_shards *shards = context;
    const lm_model *model = shards->model;
    lm_interval rows = lm_local_rows(shards, p);
    lm_tensor weight = lm_local_weight(shards, p), master = lm_local_shard_of(shards, p)->master;
    if (rows.count == p->region.rows) {
        lm_parameter_draw(model->device, weight, p, init, model->seed);
        if (master.data) lm_parameter_draw(model->device, master, p, init, model->seed);
        return;
    }
    lm_tensor whole = lm_gradient(p), drawn = lm_rows(whole, rows.first, rows.count);
    lm_parameter_draw(model->device, whole, p, init, model->seed);
    LM_COMPUTE(model->device, "weight = drawn;  master = drawn", weight, master, drawn);
}

static void upload(const void *context, const lm_parameter *p, float *values) {
    const lm_shards *shards = context;
    lm_device *device = shards->model->device;
    lm_tensor master = lm_local_shard_of(shards, p)->master;
    values += lm_local_rows(shards, p).first * p->region.cols;
    if (master.data) device->upload(device, master, values);
    lm_upload_weight(device, lm_local_weight(shards, p), values);
}

lm_weight_sink lm_shards_sink(const lm_shards *shards) {
    return (lm_weight_sink){shards, owns_rows, draw, upload};
}
