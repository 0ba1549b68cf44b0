/* Fira's limiter: the norm of a tensor's step grows by at most 1% an update. */
#pragma once

#include "train/step/method.h"

typedef struct {
    lm_tensor last_norm; /* 0 means that there is none yet */
    lm_tensor norm;      /* scratch */
} lm_limiter;

void lm_limiter_declare(lm_limiter *limiter, lm_slot *slot);

/* Shrinks `x` as the limit demands, for a step whose norm is `scale` times that of `measured`. */
void lm_limit(const lm_limiter *limiter, lm_device *device, lm_tensor x, lm_tensor measured, double scale);
