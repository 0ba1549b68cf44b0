#include "common/model/mlp.h"

void lm_mlp_declare(lm_mlp *mlp, lm_parameters *parameters, lm_linear_block *linears, const lm_model_config *config) {
    lm_width hidden = lm_exact_width(config->hidden_size);
    lm_width intermediate = lm_padded_width(parameters, config->intermediate_size);
    lm_linear_spec gate_up = {.role = LM_ROLE_MLP,
                              .init_std = config->initializer_range,
                              .has_bias = config->mlp_bias,
                              .inputs = hidden,
                              .layers = {{"mlp.gate_proj", intermediate}, {"mlp.up_proj", intermediate}}};
    lm_linear_spec down = {.role = LM_ROLE_MLP,
                           .init_std = config->residual_initializer_range,
                           .has_bias = config->mlp_bias,
                           .inputs = intermediate,
                           .layers = {{"mlp.down_proj", hidden}}};
    mlp->gate_up_proj = lm_linear_declare(linears, parameters, gate_up);
    mlp->down_proj = lm_linear_declare(linears, parameters, down);
    const lm_linear_config *of_gate = mlp->gate_up_proj->first->config;
    mlp->has_silu = !lm_form_of(of_gate)->drops_mlp_activation || !lm_form_of(of_gate)->drops_mlp_activation(of_gate);
}

void lm_mlp_plan(lm_mlp *mlp, const lm_planner *planner) {
    lm_plan_activation(planner, &mlp->gate_up, LM_COSTLY, mlp->gate_up_proj->outputs);
    lm_plan_activation(planner, &mlp->gated, LM_CHEAP, mlp->down_proj->inputs);
    lm_plan_activation(planner, &mlp->d_gate_up, LM_BACKWARD, mlp->gate_up_proj->outputs);
    lm_plan_activation(planner, &mlp->d_gated, LM_BACKWARD, mlp->down_proj->inputs);
}

static lm_tensor gate_or_up(lm_tensor gate_up, int which) {
    return lm_cols(gate_up, which * (gate_up.cols / 2), gate_up.cols / 2);
}

/* An activation must give 0 where gate and up are 0, since the padding of the intermediate width relies on that. */
static void activation_forward(const lm_pass *pass, const lm_mlp *mlp) {
    lm_tensor gate_up = lm_in_use(pass, mlp->gate_up), gated = lm_in_use(pass, mlp->gated);
    if (mlp->has_silu) {
        pass->device->swiglu(pass->device, gated, gate_up);
        return;
    }
    lm_tensor gate = gate_or_up(gate_up, 0), up = gate_or_up(gate_up, 1);
    LM_COMPUTE(pass->device, "gated = gate * up", gated, gate, up);
}

static void activation_backward(const lm_pass *pass, const lm_mlp *mlp) {
    lm_tensor gate_up = lm_in_use(pass, mlp->gate_up), d_gate_up = lm_in_use(pass, mlp->d_gate_up);
    lm_tensor d_gated = lm_in_use(pass, mlp->d_gated);
    if (mlp->has_silu) {
        pass->device->swiglu_backward(pass->device, d_gate_up, d_gated, gate_up);
        return;
    }
    lm_tensor gate = gate_or_up(gate_up, 0), up = gate_or_up(gate_up, 1), d_gate = gate_or_up(d_gate_up, 0),
              d_up = gate_or_up(d_gate_up, 1);
    LM_COMPUTE(pass->device, "d_gate = d_gated * up;  d_up = d_gated * gate", d_gate, d_up, d_gated, gate, up);
}

/* Without y, this stops before down_proj. */
void lm_mlp_forward(const lm_pass *pass, const lm_mlp *mlp, lm_tensor y, lm_tensor x) {
    lm_linear_forward(pass, mlp->gate_up_proj, lm_in_use(pass, mlp->gate_up), x);
    activation_forward(pass, mlp);
    if (y.data) lm_linear_forward(pass, mlp->down_proj, y, lm_in_use(pass, mlp->gated));
}

/* Backward does not read the MLP's output, so down_proj runs only if its form saves something. */
void lm_mlp_recompute(const lm_pass *pass, const lm_mlp *mlp, lm_tensor scratch, lm_tensor x) {
    lm_mlp_forward(pass, mlp, mlp->down_proj->first->saved_width > 0 ? scratch : (lm_tensor){0}, x);
}

void lm_mlp_recompute_cheap(const lm_pass *pass, const lm_mlp *mlp) {
    activation_forward(pass, mlp);
}

void lm_mlp_backward(const lm_pass *pass, const lm_mlp *mlp, lm_tensor d_x, lm_tensor d_y, lm_tensor x) {
    lm_linear_backward(pass, mlp->down_proj, lm_in_use(pass, mlp->d_gated), d_y, lm_in_use(pass, mlp->gated));
    activation_backward(pass, mlp);
    lm_linear_backward(pass, mlp->gate_up_proj, d_x, lm_in_use(pass, mlp->d_gate_up), x);
}
