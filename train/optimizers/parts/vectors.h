/* Adam-mini, MARS and SCALE have a rule for matrices that covers the embedding and the head too. MARS and SCALE give
 * all other tensors, which are mostly vectors, Adam's step at the learning rate --lr_1d. */
#pragma once

#include "train/step/method.h"

/* This is true of the targets, and of the embedding and the head unless a group gives them target=false. */
bool lm_takes_matrix_rule(const lm_slot *slot);

extern const lm_option_group lm_vector_option_group;

/* This returns the step with the scheduled --lr_1d as its learning rate, in its decay too. `default_lr` stands in for
 * an unset flag. The result points to `options`. */
lm_step lm_vector_step(const lm_step *step, const lm_optimizer_options *options, double default_lr);
