#include "train/parallel/data_parallel.h"

static void reduce_unit(void *context, int unit) {
    lm_model *model = context;
    model->device->exchange(model->device, &(lm_transfer){LM_SUM_FOR_ALL, 0, lm_unit_gradients(model, unit)}, 1);
}

lm_status lm_accumulate_gradients(lm_pass *pass, const lm_feed *feed, double loss_scale, lm_error *err) {
    const lm_global_batch *global = &feed->global;
    lm_model *model = pass->model;
    /* Every target weighs the same, whichever rank and micro-batch it falls in. */
    float weight = (float)(loss_scale / (double)lm_max(1, global->targets));
    /* In the last backward pass, each unit is sent while the earlier ones are still computed. */
    lm_backward_listener reducer = {reduce_unit, model};
    lm_status status = LM_OK;

    lm_model_zero_gradients(model);
    for (int64_t index = 0; index < global->micro_batches; index++) {
        lm_batch batch = {0};
        if (!status) status = lm_feed_read(feed, &batch, index, err);
        lm_pass_train(pass, &batch, weight, index + 1 == global->micro_batches ? &reducer : NULL);
    }
    model->device->await_exchange(model->device, model->device->exchange(model->device, NULL, 0));
    return status;
}
