#include "common/model/loss_and_grad_norm.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "common/base/memory.h"
#include "common/runtime/runtime.h"

enum { LOSS, FIRST_GRADIENT };

void lm_accumulator_plan(lm_accumulator *a, lm_plan *plan, lm_device *device, const lm_parameters *parameters) {
    int64_t count = FIRST_GRADIENT + parameters->count;
    *a = (lm_accumulator){device, parameters, .host_sums = lm_alloc(count + 1, sizeof *a->host_sums)};
    lm_plan_add(plan, &a->sums, LM_MEMORY_ACTIVATIONS, LM_F64, 1, count);
}

void lm_accumulator_free(lm_accumulator *a) {
    free(a->host_sums);
    *a = (lm_accumulator){0};
}

void lm_accumulator_add_losses(const lm_accumulator *a, lm_tensor losses) {
    a->device->add_sums(a->device, &(lm_sum_job){.total = lm_cols(a->sums, LOSS, 1), .x = losses}, 1);
}

void lm_accumulator_clear_losses(lm_accumulator *a) {
    a->device->fill(a->device, lm_cols(a->sums, LOSS, 1), 0);
    a->flops = 0;
}

void lm_accumulator_clear(lm_accumulator *a) {
    a->device->fill(a->device, a->sums, 0);
    a->flops = 0;
}

lm_sum_job lm_accumulator_gradient_job(const lm_accumulator *a, const lm_parameter *p, lm_tensor gradient) {
    return (lm_sum_job){lm_cols(a->sums, FIRST_GRADIENT + (p - a->parameters->list), 1), gradient, .squares = true};
}

/* Optimizers square gradients in fp32, where these would make the state infinite. */
static bool overflows(double squares) {
    return !(squares <= FLT_MAX);
}

bool lm_accumulator_is_finite(lm_accumulator *a) {
    lm_error later;
    a->device->download(a->device, a->host_sums, a->sums);
    int64_t finite = lm_device_status(a->device, &later) == LM_OK && isfinite(a->host_sums[LOSS]);
    for (int64_t i = FIRST_GRADIENT; i < a->sums.cols; i++)
        finite = finite && !overflows(a->host_sums[i]);
    lm_comm_all_reduce(a->device->comm, &finite, 1, LM_I64, LM_REDUCE_MIN);
    return finite;
}

lm_status lm_accumulator_take(lm_accumulator *a, lm_totals *totals, lm_error *err) {
    lm_device *device = a->device;
    double *sums = a->host_sums, *flops = sums + a->sums.cols;
    device->download(device, sums, a->sums);
    LM_TRY(lm_device_status(device, err));
    *flops = a->flops;
    lm_accumulator_clear(a);
    lm_comm_all_reduce(device->comm, sums, a->sums.cols + 1, LM_F64, LM_REDUCE_SUM);
    *totals = (lm_totals){.loss = sums[LOSS], .flops = *flops};
    for (int i = a->parameters->count - 1; i >= 0; i--) {
        double squares = sums[FIRST_GRADIENT + i];
        totals->gradient_squares += squares > FLT_MAX ? INFINITY : squares;
        if (overflows(squares)) totals->first_bad_gradient = &a->parameters->list[i];
    }
    return LM_OK;
}
