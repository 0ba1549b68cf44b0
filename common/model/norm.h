/* RMSNorm: output = weight * input / sqrt(mean(input^2) + eps). */
#pragma once

#include "common/model/core/pass.h"

typedef struct {
    const lm_parameter *weight;
    float eps;
    lm_tensor input, output; /* [capacity, width] */
    lm_tensor inv_rms;       /* [1, capacity], fp32 */
} lm_norm;

/* The residual stream is `stream` + `branch`. That addition waits, so that the next norm can do it on its way. */
typedef struct {
    lm_tensor stream, branch;
} lm_residual;

void lm_norm_declare(lm_norm *norm, lm_parameters *parameters, const char *name, int64_t width, double eps);
void lm_norm_plan(lm_norm *norm, const lm_planner *planner, lm_lifetime input, lm_lifetime output);

/* This norms what is in norm->input, and gives the output. */
lm_tensor lm_norm_forward(const lm_pass *pass, const lm_norm *norm);
/* This first sets norm->input to the residual stream, in the same kernel. Without a branch, it must be there already.
 */
lm_tensor lm_add_and_norm_forward(const lm_pass *pass, const lm_norm *norm, lm_residual residual);

/* The first overwrites d_input. The second adds to it, since there it is the gradient of the residual stream. */
void lm_norm_backward(const lm_pass *pass, const lm_norm *norm, lm_tensor d_input, lm_tensor d_output);
void lm_add_and_norm_backward(const lm_pass *pass, const lm_norm *norm, lm_tensor d_input, lm_tensor d_output);
