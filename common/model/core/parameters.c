#include "common/model/core/parameters.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <xxhash.h>

#include "common/base/memory.h"
#include "kernels/random.h"

void lm_parameters_open(lm_parameters *parameters, int units, int64_t width_multiple, lm_freezer freezer) {
    *parameters = (lm_parameters){.list = lm_alloc((int64_t)units * LM_MAX_UNIT_PARAMETERS, sizeof(lm_parameter)),
                                  .units = lm_alloc(units, sizeof(lm_unit)),
                                  .width_multiple = width_multiple,
                                  .freezer = freezer};
}

void lm_parameters_free(lm_parameters *parameters) {
    free(parameters->list);
    free(parameters->units);
    *parameters = (lm_parameters){0};
}

void lm_parameters_begin_unit(lm_parameters *parameters, const char *prefix) {
    lm_parameter *next = parameters->list + parameters->count;
    parameters->units[parameters->unit_count] = (lm_unit){parameters->unit_count, next, next};
    snprintf(parameters->prefix, sizeof parameters->prefix, "%s", prefix);
}

lm_parameter *lm_declare_matrix(lm_parameters *parameters, const char *name, lm_role role, lm_width rows, lm_width cols,
                                lm_init init) {
    lm_unit *unit = &parameters->units[parameters->unit_count];
    assert(unit->end - unit->first < LM_MAX_UNIT_PARAMETERS);
    lm_parameter *p = unit->end++;
    *p = (lm_parameter){.role = role,
                        .init = init,
                        .unit = unit,
                        .region = {0, rows.size, cols.size, lm_aligned(cols.padded)},
                        .padded = {0, rows.padded, cols.padded, lm_aligned(cols.padded)}};
    int length = snprintf(p->name, sizeof p->name, "%s%s", parameters->prefix, name);
    assert(length < (int)sizeof p->name);
    parameters->count++;
    return p;
}

lm_parameter *lm_declare_vector(lm_parameters *parameters, const char *name, lm_role role, int64_t length,
                                lm_init init) {
    lm_parameter *p = lm_declare_matrix(parameters, name, role, lm_exact_width(1), lm_exact_width(length), init);
    p->is_vector = true;
    return p;
}

static void lay_out_section(lm_unit *unit, lm_training section) {
    for (lm_parameter *p = unit->first; p < unit->end; p++) {
        if (p->training != section) continue;
        p->region.offset = p->padded.offset = p->gradient_offset = unit->elements;
        unit->elements += lm_extent(p);
    }
}

bool lm_parameters_freezes(const lm_parameters *parameters, const char *full_name) {
    return parameters->freezer.is_frozen && parameters->freezer.is_frozen(parameters->freezer.context, full_name);
}

static void freeze(lm_unit *unit, lm_parameter *p) {
    p->training = LM_FROZEN;
    p->is_target = false;
    p->discards_gradient = !p->backward_may_skip;
    p->discarded_offset = unit->discarded_elements;
    if (p->discards_gradient) unit->discarded_elements += lm_extent(p);
}

/* A unit that is frozen whole keeps one element of gradient, since no tensor is empty. */
void lm_parameters_end_unit(lm_parameters *parameters) {
    lm_unit *unit = &parameters->units[parameters->unit_count++];
    for (lm_parameter *p = unit->first; p < unit->end; p++)
        if (p->training != LM_FROZEN && lm_parameters_freezes(parameters, p->name)) freeze(unit, p);
    lay_out_section(unit, LM_TRAINED);
    lay_out_section(unit, LM_FROZEN_WITH_GRADIENT);
    unit->gradient_elements = lm_max(1, unit->elements);
    lay_out_section(unit, LM_FROZEN);
    for (lm_parameter *p = unit->first; p < unit->end; p++) {
        int64_t values = p->region.rows * p->region.cols;
        p->requires_grad = !lm_is_frozen(p);
        parameters->values += values;
        parameters->trained_values += lm_is_frozen(p) ? 0 : values;
        parameters->largest = lm_max(parameters->largest, values);
    }
}

void lm_parameters_plan_buffers(lm_parameters *parameters, lm_plan *plan) {
    for (lm_parameter *p = parameters->list; p < parameters->list + parameters->count; p++)
        if (p->buffer_kind) lm_plan_add(plan, &p->buffer, LM_MEMORY_WEIGHTS, LM_I32, 1, p->region.cols);
}

lm_region lm_gradient_region(const lm_parameter *p) {
    lm_region region = p->region;
    region.offset = p->gradient_offset;
    if (!p->bases) return region;
    if (p->bases->left.rows > 0) region.rows = p->bases->left.cols;
    if (p->bases->right.rows > 0) region.cols = p->bases->right.rows;
    region.stride = lm_aligned(region.cols);
    return region;
}

lm_tensor lm_gradient_view(const lm_parameter *p, lm_region region) {
    region.offset = p->gradient_offset;
    if (p->training != LM_FROZEN) return lm_view(p->unit->gradients, region);
    assert(p->discards_gradient && "a frozen parameter has no gradient, so backward must leave it out");
    region.offset = p->discarded_offset;
    return lm_view(p->unit->discarded, region);
}

static lm_region stacked(const lm_parameter *first, int64_t rows) {
    return (lm_region){first->padded.offset, rows, first->padded.cols, first->padded.stride};
}

lm_tensor lm_stacked_weight(const lm_parameter *first, int64_t rows) {
    return lm_view(first->unit->weights, stacked(first, rows));
}

lm_tensor lm_stacked_gradient(const lm_parameter *first, int64_t rows) {
    return lm_gradient_view(first, stacked(first, rows));
}

lm_h5_shape lm_parameter_shape(const lm_parameter *p) {
    if (p->is_vector) return (lm_h5_shape){LM_F32, 1, {p->region.cols}};
    return (lm_h5_shape){LM_F32, 2, {p->region.rows, p->region.cols}};
}

lm_safetensor lm_parameter_safetensor(const lm_parameter *p) {
    lm_h5_shape shape = lm_parameter_shape(p);
    return (lm_safetensor){p->name, shape.ndim, {shape.dims[0], shape.dims[1]}};
}

lm_tensor_name lm_buffer_name(const lm_parameter *owner) {
    lm_tensor_name name;
    int module_length = (int)(strrchr(owner->name, '.') - owner->name);
    snprintf(name.text, sizeof name.text, "%.*s.%s", module_length, owner->name, owner->buffer_kind->name);
    return name;
}

lm_init lm_init_kaiming(int64_t fan_in) {
    return (lm_init){LM_FILL_UNIFORM, 1 / sqrt((double)fan_in)};
}

uint64_t lm_named_key(uint64_t seed, int purpose, const char *name) {
    return lm_random_bits(lm_random_bits(seed, (uint64_t)purpose), XXH3_64bits(name, strlen(name)));
}

void lm_parameter_draw(lm_device *device, lm_tensor x, const lm_parameter *p, lm_init init, uint64_t seed) {
    uint64_t key = lm_named_key(seed, LM_RANDOM_INITIAL_WEIGHTS, p->name);
    switch (init.kind) {
    case LM_FILL_CONSTANT: device->fill(device, x, init.size); break;
    case LM_FILL_NORMAL: device->fill_normal(device, x, key, (float)init.size); break;
    case LM_FILL_UNIFORM: device->fill_uniform(device, x, key, (float)-init.size, (float)init.size); break;
    }
}
