#include <stdlib.h>

#include "common/base/memory.h"
#include "train/parallel/internal.h"

static void before_forward(void *context, int unit) {
    lm_parallel *parallel = context;
    if (unit == 0) lm_forget_gathered_weights(parallel);
    lm_need_weights(parallel, unit, unit + 1 < parallel->model->parameters.unit_count ? unit + 1 : -1);
}

/* The embedding's backward pass reads no weight, and a tied head uses its gradient from the start. */
static void before_backward(void *context, int unit) {
    lm_parallel *parallel = context;
    const lm_parameters *parameters = &parallel->model->parameters;
    bool tied = parameters->head.unit == 0;
    if (unit > 0) lm_need_weights(parallel, unit, unit > 1 ? unit - 1 : -1);
    if (unit > 0 || !tied) lm_open_gradients(parallel, unit);
    if (unit == parameters->final_norm.unit && tied) lm_open_gradients(parallel, 0);
}

static void after_backward(void *context, int unit) {
    lm_send_gradients(context, unit);
}

void lm_parallel_open(lm_parallel *parallel, lm_pass *pass, lm_optimizer *optimizer) {
    lm_model *model = pass->model;
    int units = model->parameters.unit_count;
    int64_t most_transfers = (int64_t)model->parameters.count + model->device->comm->world_size;
    *parallel = (lm_parallel){.pass = pass,
                              .model = model,
                              .optimizer = optimizer,
                              .transfers = lm_alloc(most_transfers, sizeof(lm_collective)),
                              .weight_tickets = lm_alloc(units, sizeof(int64_t)),
                              .gradient_tickets = lm_alloc(units, sizeof(int64_t))};
    pass->listener = (lm_pass_listener){parallel, before_forward, before_backward, after_backward};
}

void lm_parallel_close(lm_parallel *parallel) {
    if (parallel->model) lm_parallel_settle(parallel);
    free(parallel->transfers);
    free(parallel->weight_tickets);
    free(parallel->gradient_tickets);
    *parallel = (lm_parallel){0};
}

lm_status lm_parallel_run_passes(lm_parallel *parallel, const lm_feed *feed, lm_step *step, double loss_scale,
                                 lm_error *err) {
    const lm_global_batch *global = &feed->global;
    /* Every target weighs the same, whichever rank and micro-batch it falls in. */
    float weight = (float)(loss_scale / (double)lm_max(1, global->targets));
    lm_status status = LM_OK;
    assert(global->micro_batches == 1 || !parallel->model->storage.per_layer);
    parallel->step = step;
    parallel->payload = 0;
    parallel->stepped_units = 0;
    for (int64_t index = 0; index < global->micro_batches; index++) {
        lm_batch batch = {0};
        if (!status) status = lm_feed_read(feed, &batch, index, err);
        parallel->is_first_batch = index == 0;
        parallel->is_last_batch = index + 1 == global->micro_batches;
        parallel->pass->starts_gradients = parallel->is_first_batch || lm_gradients_take_turns(parallel->model);
        parallel->unsent = parallel->unreceived = parallel->model->parameters.unit_count;
        lm_pass_train(parallel->pass, &batch, weight);
        lm_receive_gradients(parallel);
    }
    parallel->step = NULL;
    return status;
}
