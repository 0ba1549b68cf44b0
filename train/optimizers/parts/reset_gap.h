/* --update_gap, which SPAM and Stable-SPAM share. */
#pragma once

#include "train/step/method.h"

extern const lm_option_group lm_reset_gap_option_group;

/* The updates since the last reset of the moments: 0 at a reset. */
int64_t lm_since_reset(int64_t update);
