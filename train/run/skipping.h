/* What becomes of an update whose loss or gradient is not finite. */
#pragma once

#include "train/run/run.h"

/* Lowers the loss scale or counts a bad update, and fails once the run has diverged. `bad` is the first parameter whose
 * gradient is not finite, or NULL. */
LM_CHECKED lm_status lm_skip_update(lm_run *run, const lm_update_metrics *update, const lm_parameter *bad,
                                    lm_error *err);
