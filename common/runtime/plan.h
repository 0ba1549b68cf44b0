/* Every tensor is declared before the first step and allocated at once, so that the need is known without a device
 * and a step allocates nothing. */
#pragma once

#include "common/base/error.h"
#include "kernels/device.h"

typedef enum {
    LM_MEMORY_WEIGHTS,
    LM_MEMORY_GRADIENTS,
    LM_MEMORY_OPTIMIZER,
    LM_MEMORY_ACTIVATIONS,
    LM_MEMORY_WORKSPACE, /* the optimizer's scratch, and that of its factorisations */
    LM_MEMORY_CATEGORIES
} lm_memory_category;

typedef struct lm_plan_entry lm_plan_entry;

/* Zeroed means empty. */
typedef struct {
    int64_t bytes[LM_MEMORY_CATEGORIES];
    lm_plan_entry *entries;
    int64_t count, capacity;
    lm_device *device;
} lm_plan;

/* Gives *tensor its shape now, with an aligned stride, and its memory at lm_plan_commit; it must not move between. */
void lm_plan_add(lm_plan *plan, lm_tensor *tensor, lm_memory_category category, lm_dtype dtype, int64_t rows,
                 int64_t cols);

/* Every tensor starts as zeros. */
LM_CHECKED lm_status lm_plan_commit(lm_plan *plan, lm_device *device, lm_error *err);

typedef struct {
    char text[256];
} lm_plan_summary;

/* "2.1 GiB (weights 222.0 MiB, ...)" */
lm_plan_summary lm_plan_describe(const lm_plan *plan);

/* Releases the memory; call it before closing the device. */
void lm_plan_free(lm_plan *plan);
