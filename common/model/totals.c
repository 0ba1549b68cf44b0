#include "common/model/totals.h"

#include <float.h>
#include <math.h>

#include "common/runtime/runtime.h"

void lm_pass_add_losses(const lm_pass *pass, lm_tensor losses) {
    lm_device *device = pass->model->device;
    device->add_sums(device, &(lm_sum_job){.total = lm_cols(pass->sums, LM_SUM_OF_LOSSES, 1), .x = losses}, 1);
}

void lm_pass_add_gradient_squares(lm_pass *pass, lm_interval units) {
    const lm_model *model = pass->model;
    const lm_parameters *parameters = &model->parameters;
    const lm_parameter *end = parameters->units[units.first + units.count - 1].end;
    int rank = model->device->comm->rank;
    int64_t count = 0;
    if (model->storage.sharding == LM_SHARD_NONE && rank > 0) return;
    for (const lm_parameter *p = parameters->units[units.first].first; p < end; p++) {
        if (!lm_model_needs_gradient(model, p) || lm_held_rows(model, p, rank).count == 0) continue;
        lm_tensor total = lm_cols(pass->sums, LM_FIRST_SUM_OF_SQUARES + (p - parameters->list), 1);
        pass->sum_jobs[count++] = (lm_sum_job){total, lm_held_gradient(model, p), .squares = true};
    }
    model->device->add_sums(model->device, pass->sum_jobs, count);
}

/* Optimizers square gradients in fp32, where these would make the state infinite. */
static bool overflows(double squares) {
    return !(squares <= FLT_MAX);
}

bool lm_pass_totals_are_finite(lm_pass *pass) {
    lm_device *device = pass->model->device;
    lm_error later;
    device->download(device, pass->host_sums, pass->sums);
    int64_t finite = lm_device_status(device, &later) == LM_OK && isfinite(pass->host_sums[LM_SUM_OF_LOSSES]);
    for (int64_t i = LM_FIRST_SUM_OF_SQUARES; i < pass->sums.cols; i++)
        finite = finite && !overflows(pass->host_sums[i]);
    lm_comm_all_reduce(device->comm, &finite, 1, LM_I64, LM_REDUCE_MIN);
    return finite;
}

lm_status lm_pass_take_totals(lm_pass *pass, lm_pass_totals *totals, lm_error *err) {
    const lm_parameters *parameters = &pass->model->parameters;
    lm_device *device = pass->model->device;
    double *sums = pass->host_sums, *flops = sums + pass->sums.cols;
    device->download(device, sums, pass->sums);
    LM_TRY(lm_device_status(device, err));
    device->fill(device, pass->sums, 0);
    *flops = pass->flops;
    pass->flops = 0;
    lm_comm_all_reduce(device->comm, sums, pass->sums.cols + 1, LM_F64, LM_REDUCE_SUM);
    *totals = (lm_pass_totals){.loss = sums[LM_SUM_OF_LOSSES], .flops = *flops};
    for (int i = parameters->count - 1; i >= 0; i--) {
        double squares = sums[LM_FIRST_SUM_OF_SQUARES + i];
        totals->gradient_squares += squares > FLT_MAX ? INFINITY : squares;
        if (overflows(squares)) totals->first_bad_gradient = &parameters->list[i];
    }
    return LM_OK;
}
