/* Under early projection, a step that needs whole gradients takes them a window of units at a time, since the gradient
 * pool cannot hold them all. A refresh needs them, and so do clipping and the inspector. Every call is collective. */
#pragma once

#include "train/parallel/parallel.h"

/* This is lm_parallel_run_passes for whatever gradients have been requested. Where whole ones do not fit together, it
 * refreshes each window's bases and leaves its gradients projected, with the squares of the whole ones in the
 * accumulator. It refreshes nothing more once a value is not finite. With a NULL `step`, the gradients only pass by the
 * inspector. */
LM_CHECKED lm_status lm_windows_run_passes(lm_parallel *parallel, lm_feed *feed, lm_step *step, double loss_scale,
                                           lm_error *err);

/* This gives the times that a step with a refresh runs each of its micro-batches. */
int lm_windows_passes(const lm_optimizer *optimizer, int64_t micro_batches);

/* This plans the payload of an ordinary step, or of one with a refresh. */
lm_payload lm_windows_payload(lm_parallel *parallel, int64_t micro_batches, bool refreshes);
