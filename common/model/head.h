/* The head and the loss. Logits exist a chunk of rows at a time. */
#pragma once

#include "common/model/pass.h"

/* Gives the loss[1, rows] of each row of hidden[rows, hidden_size] against the pass's first targets. Unless loss_scale
 * is 0, the head gets the gradient of loss_scale times their sum, and pass->branch that of `hidden`. */
lm_tensor lm_head_losses(const lm_pass *pass, lm_tensor hidden, float loss_scale);
