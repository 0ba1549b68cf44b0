#include "common/model/norm.h"

void lm_norm_declare(lm_norm *norm, lm_parameters *parameters, const char *name, int64_t width, double eps) {
    norm->weight = lm_declare_vector(parameters, name, LM_ROLE_NORM, width, lm_init_constant(1));
    norm->eps = (float)eps;
}

void lm_norm_plan(lm_norm *norm, const lm_planner *planner, lm_lifetime input, lm_lifetime output) {
    lm_plan_activation(planner, &norm->input, input, norm->weight->region.cols);
    lm_plan_activation(planner, &norm->output, output, norm->weight->region.cols);
    lm_plan_fp32_activation(planner, &norm->inv_rms, input, 1, planner->capacity);
}

lm_tensor lm_norm_forward(const lm_pass *pass, const lm_norm *norm) {
    return lm_add_and_norm_forward(pass, norm, (lm_residual){0});
}

lm_tensor lm_add_and_norm_forward(const lm_pass *pass, const lm_norm *norm, lm_residual residual) {
    lm_rmsnorm_args args = {.y = lm_in_use(pass, norm->output),
                            .inv_rms = lm_cols(norm->inv_rms, 0, pass->batch.count),
                            .x = lm_in_use(pass, norm->input),
                            .weight = lm_weight(norm->weight),
                            .eps = norm->eps};
    if (residual.branch.data) {
        args.sum = args.x;
        args.x = residual.stream;
        args.branch = residual.branch;
    }
    pass->device->rmsnorm(pass->device, &args);
    return args.y;
}

static void backward(const lm_pass *pass, const lm_norm *norm, lm_tensor d_input, lm_tensor d_output, bool adds) {
    lm_rmsnorm_backward_args args = {.d_s = d_input,
                                     .d_weight = lm_gradient(norm->weight),
                                     .d_y = d_output,
                                     .s = lm_in_use(pass, norm->input),
                                     .inv_rms = lm_cols(norm->inv_rms, 0, pass->batch.count),
                                     .weight = lm_weight(norm->weight),
                                     .adds_to_d_s = adds,
                                     .adds_to_d_weight = pass->accumulates};
    pass->device->rmsnorm_backward(pass->device, &args);
}

void lm_norm_backward(const lm_pass *pass, const lm_norm *norm, lm_tensor d_input, lm_tensor d_output) {
    backward(pass, norm, d_input, d_output, false);
}

void lm_add_and_norm_backward(const lm_pass *pass, const lm_norm *norm, lm_tensor d_input, lm_tensor d_output) {
    backward(pass, norm, d_input, d_output, true);
}
