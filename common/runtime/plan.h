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
    LM_MEMORY_BUFFERS,   /* other ranks' weights, gradients and bases, while a pass uses them */
    LM_MEMORY_CATEGORIES
} lm_memory_category;

typedef struct lm_plan_entry lm_plan_entry;

/* Memory that several users have in turn, as large as the neediest one's. Zeroed means empty. */
typedef struct {
    lm_tensor memory;
    int64_t bytes, next;
} lm_room;

/* Zeroed means empty. */
typedef struct {
    int64_t bytes[LM_MEMORY_CATEGORIES];
    lm_plan_entry *entries;
    int64_t count, capacity;
    lm_device *device;
    lm_room transient; /* for the head, for one block's backward pass, and for the optimizer */
} lm_plan;

/* Gives *tensor its shape now, with an aligned stride, and its memory at lm_plan_commit; it must not move between. */
void lm_plan_add(lm_plan *plan, lm_tensor *tensor, lm_memory_category category, lm_dtype dtype, int64_t rows,
                 int64_t cols);

/* Tensors added from here on lie beside each other, and over the earlier ones. */
void lm_room_begin_user(lm_room *room);
/* As lm_plan_add, but the content is undefined. After its last tensor, the room needs a place of its own. */
void lm_room_add(lm_plan *plan, lm_room *room, lm_tensor *tensor, lm_dtype dtype, int64_t rows, int64_t cols);
void lm_plan_add_room(lm_plan *plan, lm_room *room, lm_memory_category category);
/* The same in plan->transient, which has its place. The category counts what the room grows by. */
void lm_plan_add_transient(lm_plan *plan, lm_tensor *tensor, lm_memory_category category, lm_dtype dtype, int64_t rows,
                           int64_t cols);

/* Every tensor starts as zeros. */
LM_CHECKED lm_status lm_plan_commit(lm_plan *plan, lm_device *device, lm_error *err);

typedef struct {
    char text[320];
} lm_plan_summary;

/* "2.1 GiB (weights 222.0 MiB, ...)" */
lm_plan_summary lm_plan_describe(const lm_plan *plan);

/* Releases the memory; call it before closing the device. */
void lm_plan_free(lm_plan *plan);
