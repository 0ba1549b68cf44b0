/* These checks cover uploads, downloads and collectives. Their results are known exactly, and need no reference. */
#pragma once

#include "kernels/device.h"

typedef struct {
    const char *name;
    const char *(*run)(lm_device *device); /* This is collective, and returns NULL or what is wrong. */
} lm_movement_check;

extern const lm_movement_check lm_movement_checks[]; /* The list ends with a NULL name. */

/* This runs one all-reduce, and is therefore collective. */
bool lm_all_reduce_is_exact(lm_device *device);
/* This is collective too, and needs the device's groups. */
bool lm_group_collectives_are_exact(lm_device *device);
/* This collective call runs one all-reduce and one reduce in bf16. */
bool lm_bf16_reductions_are_exact(lm_device *device);
