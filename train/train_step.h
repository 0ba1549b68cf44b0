/* A training step computes the gradients of a global batch, waits once for the device, and launches the optimizer's
 * step, which may still be running when the call returns. */
#pragma once

#include "train/records/metrics.h"
#include "train/run/data.h"

/* This reads the first micro-batch of the step that comes `steps_ahead` after the next. A job calls it with 0 before
 * its first step, and each step then prefetches for the one after it. */
void lm_train_step_prefetch(const lm_trainer *trainer, lm_train_data *data, int steps_ahead);

/* The call is collective, and advances trainer->counts. After LM_BAD_INPUT, the weights and the optimizer's state are
 * unchanged. */
LM_CHECKED lm_status lm_train_step(lm_trainer *trainer, lm_train_data *data, lm_step_metrics *metrics, lm_error *err);
