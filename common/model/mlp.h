/* The MLP of a block, SwiGLU: y = down(silu(gate(x)) * up(x)). */
#pragma once

#include "common/model/config/config.h"

typedef struct {
    const lm_linear_group *gate_up_proj, *down_proj;
    bool has_silu;                /* A form of linear layer that has its own nonlinearity may drop this one. */
    lm_tensor gate_up, d_gate_up; /* [capacity, 2 * padded intermediate_size]: the gate, then up */
    lm_tensor gated, d_gated;     /* [capacity, padded intermediate_size] */
} lm_mlp;

void lm_mlp_declare(lm_mlp *mlp, lm_parameters *parameters, lm_linear_block *linears, const lm_model_config *config);
void lm_mlp_plan(lm_mlp *mlp, const lm_planner *planner);

/* x and y are [tokens, hidden_size]. */
void lm_mlp_forward(const lm_pass *pass, const lm_mlp *mlp, lm_tensor y, lm_tensor x);
/* For activation checkpointing, these compute again all that backward reads, or only what is LM_CHEAP. The first may
 * overwrite `scratch`, which has the shape of x. */
void lm_mlp_recompute(const lm_pass *pass, const lm_mlp *mlp, lm_tensor scratch, lm_tensor x);
void lm_mlp_recompute_cheap(const lm_pass *pass, const lm_mlp *mlp);
/* d_x may be d_y. */
void lm_mlp_backward(const lm_pass *pass, const lm_mlp *mlp, lm_tensor d_x, lm_tensor d_y, lm_tensor x);
