/* Weights on their way from their owners: once an update under ZeRO-1, and under full sharding ahead of each use. */
#include "train/parallel/internal.h"

static void gather(lm_parallel *parallel, int unit) {
    const lm_model *model = parallel->model;
    const lm_unit *parameters = &model->parameters.units[unit];
    int *gathered = &parallel->gathered[lm_unit_buffer(model, unit)];
    if (*gathered == unit) return;
    *gathered = unit;
    lm_formula_list copies = {.device = model->device};
    for (const lm_parameter *p = parameters->first; p < parameters->end; p++) {
        lm_interval span = lm_held_elements(model, p, model->device->comm->rank);
        if (span.count == 0) continue;
        lm_tensor in_unit = lm_cols(model->weights[unit], span.first, span.count),
                  held = lm_holding_of(model, p)->weight;
        LM_LIST_FORMULA(&copies, "in_unit = held", in_unit, held);
    }
    lm_formula_list_run(&copies);
    parallel->weight_tickets[unit] = lm_start_transfers(parallel, unit, LM_ALL_WEIGHTS);
}

void lm_need_weights(lm_parallel *parallel, int unit, int next) {
    const lm_model *model = parallel->model;
    if (model->storage.sharding == LM_SHARD_FULL) {
        gather(parallel, unit);
        if (next >= 0 && lm_unit_buffer(model, next) != lm_unit_buffer(model, unit)) gather(parallel, next);
    }
    model->device->wait_collectives(model->device, parallel->weight_tickets[unit]);
    parallel->weight_tickets[unit] = 0;
}

void lm_forget_gathered_weights(lm_parallel *parallel) {
    for (int buffer = 0; buffer < LM_UNIT_BUFFERS; buffer++)
        parallel->gathered[buffer] = -1;
}

void lm_parallel_publish_weights(lm_parallel *parallel, bool frozen_too) {
    const lm_model *model = parallel->model;
    if (model->storage.sharding != LM_SHARD_OPTIMIZER) return;
    for (int unit = 0; unit < model->parameters.unit_count; unit++)
        parallel->weight_tickets[unit] =
            lm_start_transfers(parallel, unit, frozen_too ? LM_ALL_WEIGHTS : LM_TRAINED_WEIGHTS);
}

void lm_parallel_settle(lm_parallel *parallel) {
    lm_device *device = parallel->model->device;
    int64_t last = parallel->weight_tickets[parallel->model->parameters.unit_count - 1];
    if (last > 0) device->wait_collectives(device, last);
}
