/* One update: gradients, one wait for the device, and the optimizer's step, which is still running at the return. */
#pragma once

#include "train/run/run.h"

/* Before the first update of this process. */
void lm_update_prefetch(lm_run *run);

/* Collective. Advances run->counts. After LM_BAD_INPUT the weights and their state are as they were. */
LM_CHECKED lm_status lm_update(lm_run *run, lm_update_metrics *update, lm_error *err);
