/* Every tensor is declared before the first step and allocated at once, so that the need is known without a device
 * and a step allocates nothing. */
#pragma once

#include "common/base/files.h"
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

extern const char *const lm_memory_category_names[LM_MEMORY_CATEGORIES];

typedef struct lm_plan_entry lm_plan_entry;

/* Memory that several users have in turn, as large as the neediest one's. Zeroed means empty. */
typedef struct {
    lm_tensor memory;
    int64_t bytes, next;
} lm_arena;

/* Zeroed means empty. */
typedef struct {
    int64_t bytes[LM_MEMORY_CATEGORIES];
    lm_plan_entry *entries;
    int64_t count, capacity;
    lm_device *device;
    lm_dtype compute_dtype; /* 16 bits take scratch of the device's own */
    lm_arena transient;     /* for the head, for one block's backward pass, and for the optimizer */
} lm_plan;

/* Gives *tensor its shape now, with an aligned stride, and its memory at lm_plan_commit; it must not move between. */
void lm_plan_add(lm_plan *plan, lm_tensor *tensor, lm_memory_category category, lm_dtype dtype, int64_t rows,
                 int64_t cols);

/* Tensors added from here on lie beside each other, and over the earlier ones. */
void lm_arena_rewind(lm_arena *room);
/* As lm_plan_add, but the content is undefined. After its last tensor, the room needs a place of its own. */
void lm_arena_add(lm_plan *plan, lm_arena *room, lm_tensor *tensor, lm_dtype dtype, int64_t rows, int64_t cols);
void lm_plan_add_arena(lm_plan *plan, lm_arena *room, lm_memory_category category);
/* The same in plan->transient, which has its place. The category counts what the room grows by. */
void lm_plan_add_transient(lm_plan *plan, lm_tensor *tensor, lm_memory_category category, lm_dtype dtype, int64_t rows,
                           int64_t cols);

/* Every tensor starts as zeros. */
LM_CHECKED lm_status lm_plan_commit(lm_plan *plan, lm_device *device, lm_error *err);

typedef struct {
    int64_t bytes[LM_MEMORY_CATEGORIES];
    int64_t process; /* beside the tensors */
    int64_t total;
    int64_t available; /* the most that the total may be */
} lm_need;

/* Before the plan is committed. */
lm_need lm_plan_need(const lm_plan *plan, const lm_device *device);
/* "2.1 GiB (weights 222.0 MiB, ...)" */
lm_path lm_need_text(const lm_need *need);
LM_CHECKED lm_status lm_refuse_need(const lm_need *need, const lm_device *device, const char *remedy, lm_error *err);

/* Releases the memory; call it before closing the device. */
void lm_plan_free(lm_plan *plan);
