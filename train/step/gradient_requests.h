/* The optimizer tells the model which gradients backward must compute in a step.
 *
 * Under --project_early, a target's gradient is projected by the optimizer's bases on its way, except at a refresh. A
 * linear layer that has a part which is LM_FROZEN_WITH_GRADIENT gives that part's gradient at a refresh, in place of
 * the others'. */
#pragma once

#include "train/step/optimizer.h"

void lm_request_gradients(lm_optimizer *optimizer, bool refreshes);

/* This comes after lm_optimizer_declare, and before the model plans its activations. */
void lm_early_projection_plan(lm_optimizer *optimizer);
/* This collective call gives every rank's backward pass the present bases. It does nothing without early projection. */
void lm_early_projection_publish(const lm_optimizer *optimizer);
