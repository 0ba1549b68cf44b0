/* The sums that passes leave on the device, and their way to the host and over the ranks. */
#pragma once

#include "common/model/pass.h"

/* In pass->sums: the loss, and then for each parameter the squares of its gradient. */
enum { LM_SUM_OF_LOSSES, LM_FIRST_SUM_OF_SQUARES };

void lm_pass_add_losses(const lm_pass *pass, lm_tensor losses);
/* Once the units' gradients are summed over the ranks. */
void lm_pass_add_gradient_squares(lm_pass *pass, lm_interval units);

typedef struct {
    double loss;             /* over all ranks */
    double flops;            /* that the mathematics of training needs, over all ranks */
    double gradient_squares; /* each as one rank summed it, so that unlike cards still take the same step */
    const lm_parameter *first_bad_gradient; /* NULL if all are finite */
} lm_pass_totals;

/* Collective. Waits for the device. A device that has failed gives false, and lm_pass_take_totals then says why. */
bool lm_pass_totals_are_finite(lm_pass *pass);
/* Collective. Waits for the device, and starts the totals anew. */
LM_CHECKED lm_status lm_pass_take_totals(lm_pass *pass, lm_pass_totals *totals, lm_error *err);
