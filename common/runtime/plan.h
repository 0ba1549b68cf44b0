/* The memory plan lists every tensor of a run. Tensors are declared before the first step and allocated together, so
 * the memory that a run needs is known without a device, and a step allocates nothing. */
#pragma once

#include "common/base/files.h"
#include "kernels/device.h"

typedef enum {
    LM_MEMORY_WEIGHTS,
    LM_MEMORY_GRADIENTS,
    LM_MEMORY_OPTIMIZER,
    LM_MEMORY_ACTIVATIONS,
    LM_MEMORY_WORKSPACE, /* This is the optimizer's scratch, with that of the SVD, QR and eigh. */
    LM_MEMORY_BUFFERS,   /* These hold other ranks' weights, gradients and bases while a pass uses them. */
    LM_MEMORY_CATEGORIES
} lm_memory_category;

extern const char *const lm_memory_category_names[LM_MEMORY_CATEGORIES];

typedef struct lm_plan_entry lm_plan_entry;

/* An arena is one buffer that several groups of tensors reuse, because no two groups are live at the same time. It is
 * as large as its largest group. A zeroed arena is empty. */
typedef struct {
    lm_tensor memory;
    int64_t bytes, next;
} lm_arena;

/* A zeroed plan is empty. */
typedef struct {
    int64_t bytes[LM_MEMORY_CATEGORIES];
    lm_plan_entry *entries;
    int64_t count, capacity;
    lm_device *device;
    lm_dtype compute_dtype; /* A 16-bit type makes the device take more scratch of its own. */
    lm_arena transient;     /* The head, one block's backward pass and the optimizer reuse this arena. */
} lm_plan;

/* This gives *tensor its shape now, with an aligned stride, and its memory at lm_plan_commit. The plan keeps the
 * pointer, so the lm_tensor must not move in between. */
void lm_plan_add(lm_plan *plan, lm_tensor *tensor, lm_memory_category category, lm_dtype dtype, int64_t rows,
                 int64_t cols);

/* This starts a new group in the arena. The tensors of one group do not overlap each other, but they reuse the memory
 * of all earlier groups, and so must never be live together with them. */
void lm_arena_rewind(lm_arena *arena);
/* This is lm_plan_add for a tensor in the arena's current group. The tensor's content is undefined. */
void lm_arena_add(lm_plan *plan, lm_arena *arena, lm_tensor *tensor, lm_dtype dtype, int64_t rows, int64_t cols);
/* This declares the arena's own buffer, and must follow the last lm_arena_add to it. */
void lm_plan_add_arena(lm_plan *plan, lm_arena *arena, lm_memory_category category);
/* This adds a tensor to the current group of plan->transient, whose buffer the plan declares itself. The category is
 * charged only with the bytes by which that arena grows. */
void lm_plan_add_transient(lm_plan *plan, lm_tensor *tensor, lm_memory_category category, lm_dtype dtype, int64_t rows,
                           int64_t cols);

/* This allocates all tensors, filled with zeros, or refuses a plan that does not fit the device. */
LM_CHECKED lm_status lm_plan_commit(lm_plan *plan, lm_device *device, lm_error *err);

typedef struct {
    int64_t bytes[LM_MEMORY_CATEGORIES];
    int64_t process; /* The process takes this much beside its tensors. */
    int64_t total;
    int64_t available; /* The plan fits if the total is at most this. */
} lm_need;

/* This adds up the memory that the plan needs on the device. It must be called before lm_plan_commit. */
lm_need lm_plan_need(const lm_plan *plan, const lm_device *device);
/* The text reads like "2.1 GiB (weights 222.0 MiB, ...)". */
lm_path lm_need_text(const lm_need *need);
LM_CHECKED lm_status lm_refuse_need(const lm_need *need, const lm_device *device, const char *remedy, lm_error *err);

/* This releases the plan's memory, and must be called before the device is closed. */
void lm_plan_free(lm_plan *plan);
