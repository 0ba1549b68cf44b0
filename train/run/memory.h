/* Declares a run's tensors. */
#pragma once

#include "train/run/run.h"

/* Puts in run->plan all that this rank needs for micro-batches of `capacity` tokens. It holds no collective, logs
 * nothing, and takes no memory of the device's. */
LM_CHECKED lm_status lm_run_plan_memory(lm_run *run, const lm_model_config *config, int64_t capacity, lm_error *err);
/* Once the plan is committed and the weights and the state are filled in, on all ranks. Collective. */
void lm_run_prepare_memory(lm_run *run);
/* Afterwards the run can be planned again. */
void lm_run_free_memory(lm_run *run);
