#include "common/model/model.h"

#include <stdlib.h>

#include "common/base/memory.h"

/* Neighbours alternate, so that one travels while the other is in use, and the two large units have the same buffer.
 * A tied embedding serves both ends of a pass, and has its own. */
int lm_unit_buffer(const lm_model *model, int unit) {
    if (unit == 0) return model->config.tie_word_embeddings ? 2 : 0;
    return model->device->comm->world_size > 1 ? (model->parameters.unit_count - 1 - unit) % 2 : 0;
}

/* Each unit has memory of its own, unless they take turns in `buffers`. */
static lm_tensor *plan_units(const lm_model *model, lm_plan *plan, lm_memory_category category, lm_arena *buffers) {
    bool gradients = category == LM_MEMORY_GRADIENTS;
    lm_dtype narrow = model->storage.narrow_type;
    lm_dtype dtype = gradients ? LM_F32 : narrow != LM_F32 ? narrow : model->dtype;
    lm_tensor *units = lm_alloc(model->parameters.unit_count, sizeof *units);
    for (int i = 0; i < model->parameters.unit_count; i++) {
        const lm_unit *unit = &model->parameters.units[i];
        int64_t elements = gradients ? unit->gradient_elements : unit->elements;
        if (!buffers) {
            lm_plan_add(plan, &units[i], category, dtype, 1, elements);
            continue;
        }
        lm_arena *buffer = &buffers[lm_unit_buffer(model, i)];
        lm_arena_rewind(buffer);
        lm_arena_add(plan, buffer, &units[i], dtype, 1, elements);
    }
    for (int i = 0; i < LM_UNIT_BUFFERS && buffers; i++)
        lm_plan_add_arena(plan, &buffers[i], gradients && model->storage.per_layer ? category : LM_MEMORY_BUFFERS);
    return units;
}

static bool has_gradient_room(const lm_model *model, const lm_parameter *p) {
    return p->slice.region.offset < model->parameters.units[p->slice.unit].gradient_elements;
}

static void plan_holding(const lm_model *model, lm_plan *plan, const lm_parameter *p) {
    lm_holding *held = lm_holding_of(model, p);
    int rank = model->device->comm->rank;
    int64_t rows = lm_held_rows(model, p, rank).count, elements = lm_held_elements(model, p, rank).count;
    if (rows == 0) return;
    if (lm_model_has_masters(model))
        lm_plan_add(plan, &held->master, LM_MEMORY_WEIGHTS, LM_F32, rows, p->slice.region.cols);
    if (model->storage.sharding != LM_SHARD_FULL) return;
    lm_plan_add(plan, &held->weight, LM_MEMORY_WEIGHTS, model->dtype, 1, elements);
    if (has_gradient_room(model, p) && !model->storage.per_layer)
        lm_plan_add(plan, &held->gradient, LM_MEMORY_GRADIENTS, LM_F32, 1, elements);
}

static lm_tensor *plan_supports(const lm_parameters *parameters, lm_plan *plan) {
    lm_tensor *supports = lm_alloc(parameters->linear_count, sizeof *supports);
    for (int i = 0; i < parameters->linear_count; i++)
        lm_plan_add(plan, &supports[i], LM_MEMORY_WEIGHTS, LM_I32, 1,
                    parameters->linears[i].parts[LM_PART_SPARSE_VALUES]->slice.region.cols);
    return supports;
}

void lm_model_plan(lm_model *model, lm_plan *plan, lm_device *device, const lm_model_config *config, lm_dtype dtype,
                   lm_storage storage) {
    *model = (lm_model){.config = *config, .device = device, .dtype = dtype, .storage = storage};
    plan->compute_dtype = dtype;
    const lm_parameters *parameters = &model->parameters;
    lm_parameters_lay_out(&model->parameters, config, device->width_multiple);
    if (storage.sharding != LM_SHARD_NONE)
        lm_owners_choose(&model->owners, parameters, device->comm->world_size, storage.split_grain);
    model->weights =
        plan_units(model, plan, LM_MEMORY_WEIGHTS, storage.sharding == LM_SHARD_FULL ? model->weight_buffers : NULL);
    if (storage.trains)
        model->gradients = plan_units(model, plan, LM_MEMORY_GRADIENTS,
                                      lm_gradients_take_turns(model) ? model->gradient_buffers : NULL);
    model->holdings = lm_alloc(parameters->count, sizeof *model->holdings);
    for (const lm_parameter *p = parameters->list; p < parameters->list + parameters->count; p++)
        plan_holding(model, plan, p);
    if (config->linear.form == LM_LAYERS_SLTRAIN) model->supports = plan_supports(parameters, plan);
}

void lm_model_free(lm_model *model) {
    lm_parameters_free(&model->parameters);
    lm_owners_free(&model->owners);
    free(model->weights);
    free(model->gradients);
    free(model->holdings);
    free(model->supports);
    free(model->bases);
    *model = (lm_model){0};
}

void lm_model_expect_refresh(lm_model *model, bool refreshes) {
    model->dense_gradients = refreshes && (model->bases || model->config.linear.form == LM_LAYERS_GOLORE);
}

bool lm_model_needs_gradient(const lm_model *model, const lm_parameter *parameter) {
    bool dense_in_place = model->dense_gradients && model->config.linear.form == LM_LAYERS_GOLORE;
    return dense_in_place ? parameter->part == LM_PART_WEIGHT : !parameter->frozen;
}

const lm_gradient_bases *lm_model_bases(const lm_model *model, const lm_parameter *p) {
    return model->bases && !model->dense_gradients && p->linear ? &model->bases[p->linear->index] : NULL;
}

lm_param_slice lm_gradient_place(const lm_model *model, const lm_parameter *p) {
    const lm_gradient_bases *bases = lm_model_bases(model, p);
    lm_param_slice place = p->slice;
    if (bases && bases->left.rows > 0) place.region.rows = bases->left.cols;
    if (bases && bases->right.rows > 0) place.region.cols = bases->right.rows;
    if (bases) place.region.stride = lm_aligned(place.region.cols);
    return place;
}

lm_interval lm_held_elements(const lm_model *model, const lm_parameter *p, int rank) {
    lm_region whole = p->slice.region;
    lm_interval rows = lm_held_rows(model, p, rank);
    int64_t first = rows.first * whole.stride;
    bool has_last = rows.count > 0 && rows.first + rows.count == whole.rows;
    return (lm_interval){whole.offset + first, has_last ? p->extent - first : rows.count * whole.stride};
}

lm_interval lm_held_gradient_elements(const lm_model *model, const lm_parameter *p, int rank) {
    lm_interval span = lm_held_elements(model, p, rank);
    lm_region projected = lm_gradient_place(model, p).region;
    if (span.count > 0 && lm_model_bases(model, p)) span.count = projected.rows * projected.stride;
    return span;
}

/* This rank's rows of `region`: in `own`, or if that is absent, in the unit. */
static lm_tensor held_view(const lm_model *model, const lm_parameter *p, lm_region region, lm_tensor own,
                           lm_tensor unit) {
    lm_interval rows = lm_held_rows(model, p, model->device->comm->rank);
    assert(rows.count > 0);
    region.rows = lm_min(region.rows, rows.count);
    region.offset = own.data ? 0 : region.offset + rows.first * region.stride;
    return lm_view(own.data ? own : unit, region);
}

lm_tensor lm_held_weight(const lm_model *model, const lm_parameter *p) {
    return held_view(model, p, p->slice.region, lm_holding_of(model, p)->weight, model->weights[p->slice.unit]);
}

lm_tensor lm_held_gradient(const lm_model *model, const lm_parameter *p) {
    if (!has_gradient_room(model, p)) return (lm_tensor){0};
    return held_view(model, p, lm_gradient_place(model, p).region, lm_holding_of(model, p)->gradient,
                     model->gradients[p->slice.unit]);
}

lm_tensor lm_stored(const lm_model *model, const lm_parameter *p) {
    return lm_model_has_masters(model) ? lm_holding_of(model, p)->master : lm_held_weight(model, p);
}

void lm_linear_forward(const lm_model *model, lm_tensor y, lm_param_slice matrix, lm_tensor x) {
    model->device->matmul(model->device, y, x, lm_weight(model, matrix), (lm_product){.transpose_b = true, .alpha = 1});
}

void lm_linear_backward(const lm_model *model, lm_tensor d_x, lm_param_slice matrix, lm_tensor d_y, lm_tensor x,
                        bool adds) {
    lm_device *device = model->device;
    device->matmul(device, d_x, d_y, lm_weight(model, matrix), (lm_product){.alpha = 1});
    device->matmul(device, lm_gradient(model, matrix), d_y, x,
                   (lm_product){.transpose_a = true, .alpha = 1, .beta = adds});
}
