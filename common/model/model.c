#include "common/model/model.h"

#include <stdlib.h>

#include "common/base/memory.h"

static lm_tensor *plan_units(const lm_parameters *parameters, lm_plan *plan, lm_memory_category category,
                             lm_dtype dtype) {
    lm_tensor *buffers = lm_alloc(parameters->unit_count, sizeof *buffers);
    for (int i = 0; i < parameters->unit_count; i++) {
        const lm_unit *unit = &parameters->units[i];
        lm_plan_add(plan, &buffers[i], category, dtype, 1,
                    category == LM_MEMORY_GRADIENTS ? unit->gradient_elements : unit->elements);
    }
    return buffers;
}

static lm_tensor *plan_supports(const lm_parameters *parameters, lm_plan *plan) {
    lm_tensor *supports = lm_alloc(parameters->projection_count, sizeof *supports);
    for (int i = 0; i < parameters->projection_count; i++)
        lm_plan_add(plan, &supports[i], LM_MEMORY_WEIGHTS, LM_I32, 1,
                    parameters->projections[i].parts[LM_PART_SPARSE_VALUES]->place.region.cols);
    return supports;
}

void lm_model_plan(lm_model *model, lm_plan *plan, lm_device *device, const lm_model_config *config, lm_dtype dtype,
                   bool trains) {
    *model = (lm_model){.config = *config, .device = device, .dtype = dtype};
    lm_parameters_lay_out(&model->parameters, config, device->width_multiple);
    model->weights = plan_units(&model->parameters, plan, LM_MEMORY_WEIGHTS, dtype);
    if (dtype != LM_F32 && (trains || config->layers.form != LM_LAYERS_DENSE))
        model->masters = plan_units(&model->parameters, plan, LM_MEMORY_WEIGHTS, LM_F32);
    if (trains) model->gradients = plan_units(&model->parameters, plan, LM_MEMORY_GRADIENTS, LM_F32);
    if (config->layers.form == LM_LAYERS_SLTRAIN) model->supports = plan_supports(&model->parameters, plan);
}

void lm_model_free(lm_model *model) {
    lm_parameters_free(&model->parameters);
    free(model->weights);
    free(model->masters);
    free(model->gradients);
    free(model->supports);
    *model = (lm_model){0};
}

bool lm_model_needs_gradient(const lm_model *model, const lm_parameter *parameter) {
    bool dense_in_place = model->dense_gradients && model->config.layers.form == LM_LAYERS_GOLORE;
    return dense_in_place ? parameter->part == LM_PART_WEIGHT : !parameter->frozen;
}

lm_tensor lm_unit_gradients(const lm_model *model, int unit) {
    lm_tensor all = model->gradients[unit];
    return model->dense_gradients ? all : lm_cols(all, 0, model->parameters.units[unit].trained_elements);
}

void lm_model_zero_gradients(lm_model *model) {
    for (int unit = 0; unit < model->parameters.unit_count; unit++)
        model->device->fill(model->device, lm_unit_gradients(model, unit), 0);
}

void lm_model_round(const lm_model *model, const lm_parameter *parameter) {
    lm_tensor weight = lm_weight(model, parameter->place), master = lm_master(model, parameter->place);
    if (model->masters) LM_COMPUTE(model->device, "weight = master", weight, master);
}

void lm_linear_forward(const lm_model *model, lm_tensor y, lm_place matrix, lm_tensor x) {
    model->device->matmul(model->device, y, x, lm_weight(model, matrix), (lm_product){.transpose_b = true, .alpha = 1});
}

void lm_linear_backward(const lm_model *model, lm_tensor d_x, lm_place matrix, lm_tensor d_y, lm_tensor x) {
    lm_device *device = model->device;
    device->matmul(device, d_x, d_y, lm_weight(model, matrix), (lm_product){.alpha = 1});
    device->matmul(device, lm_gradient(model, matrix), d_y, x,
                   (lm_product){.transpose_a = true, .alpha = 1, .beta = 1});
}
