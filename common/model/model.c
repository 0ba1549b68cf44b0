#include "common/model/model.h"

#include <stdlib.h>
#include <xxhash.h>

#include "common/base/memory.h"
#include "kernels/random.h"

static lm_tensor *plan_units(const lm_parameters *parameters, lm_plan *plan, lm_memory_category category,
                             lm_dtype dtype) {
    lm_tensor *buffers = lm_alloc(parameters->unit_count, sizeof *buffers);
    for (int unit = 0; unit < parameters->unit_count; unit++)
        lm_plan_add(plan, &buffers[unit], category, dtype, 1, parameters->units[unit].elements);
    return buffers;
}

void lm_model_plan(lm_model *model, lm_plan *plan, lm_device *device, const lm_model_config *config, lm_dtype dtype,
                   bool trains) {
    *model = (lm_model){.config = *config, .device = device, .dtype = dtype};
    lm_parameters_lay_out(&model->parameters, config, device->width_multiple);
    model->weights = plan_units(&model->parameters, plan, LM_MEMORY_WEIGHTS, dtype);
    if (trains && dtype != LM_F32) model->masters = plan_units(&model->parameters, plan, LM_MEMORY_WEIGHTS, LM_F32);
    if (trains) model->gradients = plan_units(&model->parameters, plan, LM_MEMORY_GRADIENTS, LM_F32);
}

void lm_model_free(lm_model *model) {
    lm_parameters_free(&model->parameters);
    free(model->weights);
    free(model->masters);
    free(model->gradients);
    *model = (lm_model){0};
}

static void randomize(lm_device *device, lm_tensor weight, const lm_parameter *p, uint64_t key) {
    if (p->role == LM_ROLE_NORM)
        device->fill(device, weight, 1);
    else
        device->fill_normal(device, weight, lm_random_bits(key, XXH3_64bits(p->name, strlen(p->name))),
                            (float)p->init_std);
}

void lm_model_randomize(lm_model *model, uint64_t seed) {
    uint64_t key = lm_random_bits(seed, LM_RANDOM_INITIAL_WEIGHTS);
    for (const lm_parameter *p = model->parameters.list; p < model->parameters.list + model->parameters.count; p++) {
        randomize(model->device, lm_weight(model, p->place), p, key);
        if (model->masters) randomize(model->device, lm_master(model, p->place), p, key);
    }
}

/* Overwrites `values`. */
static void upload_parameter(lm_model *model, lm_place place, float *values) {
    if (model->masters) model->device->upload(model->device, lm_master(model, place), values);
    lm_round_in_place(values, model->dtype, place.region.rows * place.region.cols);
    model->device->upload(model->device, lm_weight(model, place), values);
}

lm_status lm_model_load(lm_model *model, lm_model_source *source, lm_error *err) {
    float *values = lm_alloc(model->parameters.largest, sizeof *values);
    lm_status status = LM_OK;
    for (int i = 0; i < model->parameters.count && !status; i++) {
        const lm_parameter *parameter = &model->parameters.list[i];
        status = lm_model_source_read(source, values, parameter, err);
        if (!status) upload_parameter(model, parameter->place, values);
    }
    free(values);
    return status;
}

void lm_model_zero_gradients(lm_model *model) {
    for (int unit = 0; unit < model->parameters.unit_count; unit++)
        model->device->fill(model->device, model->gradients[unit], 0);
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
