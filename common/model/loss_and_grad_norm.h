/* The loss and the gradient norm are summed on the device, and reach the host and the other ranks in one wait. */
#pragma once

#include "common/model/core/parameters.h"
#include "common/runtime/plan.h"

/* Zeroed, it is empty. */
typedef struct {
    lm_device *device;
    const lm_parameters *parameters;
    lm_tensor sums;    /* [1, 1 + parameters], fp64: the loss, and then each gradient's sum of squares */
    double *host_sums; /* This has one more entry, for the FLOPs. */
    double flops;
} lm_accumulator;

typedef struct {
    double loss;  /* This is summed over all targets on all ranks. */
    double flops; /* The mathematics of training needs these, over all ranks. */
    /* Each gradient is summed by one rank alone, so that unlike GPUs still take the same step. */
    double gradient_squares;
    const lm_parameter *first_bad_gradient; /* This is NULL if all are finite. */
} lm_totals;

void lm_accumulator_plan(lm_accumulator *accumulator, lm_plan *plan, lm_device *device,
                         const lm_parameters *parameters);
void lm_accumulator_free(lm_accumulator *accumulator);

void lm_accumulator_add_losses(const lm_accumulator *accumulator, lm_tensor losses);
/* These come before a pass is repeated. The first forgets the losses and FLOPs, and the second the gradients too. */
void lm_accumulator_clear_losses(lm_accumulator *a);
void lm_accumulator_clear(lm_accumulator *a);
/* This gives the job for device->add_sums that counts some rows of a parameter's gradient in the norm. */
lm_sum_job lm_accumulator_gradient_job(const lm_accumulator *accumulator, const lm_parameter *p, lm_tensor gradient);

/* Both are collective, and wait for the device. If that has failed, the first gives false and the second says why. */
bool lm_accumulator_is_finite(lm_accumulator *accumulator);
/* This also starts the sums anew. */
LM_CHECKED lm_status lm_accumulator_take(lm_accumulator *accumulator, lm_totals *totals, lm_error *err);
