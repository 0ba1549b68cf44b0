/* Under early projection, all gradients that a rank keeps lie in one pool, which holds a target's projected
 * gradient only. Where a step needs whole gradients, it takes the units a window at a time. A window's whole gradients
 * borrow the memory of the units that come later, and some spare memory after that:
 *
 *     | vectors | earlier windows, projected | this window, projected | this window, whole ... | spare |
 *
 * So the first windows are wide, and the last ones have only the spare memory. */
#pragma once

#include "train/sharding/shards.h"

/* The windows go from the embedding to the head, or from the head to the embedding. */
typedef enum { LM_BOTTOM_UP, LM_TOP_DOWN, LM_DIRECTIONS } lm_direction;

/* This says where one parameter's gradient lies in the pool. The two offsets are equal unless it is projected. */
typedef struct {
    lm_region projected; /* This has no rows unless the gradient is projected. */
    int64_t kept_offset[LM_DIRECTIONS], whole_offset[LM_DIRECTIONS];
} lm_pool_entry;

/* A zeroed pool is empty, and the shards then have the gradients. A planned pool must not move. */
typedef struct {
    const lm_shards *shards;
    lm_arena arena;
    lm_tensor memory;                    /* [1, elements] */
    lm_pool_entry *entries;              /* Each parameter has one. */
    lm_interval *windows[LM_DIRECTIONS]; /* These ranges of units are the same on all ranks. */
    int window_count[LM_DIRECTIONS];
    lm_direction direction;
} lm_gradient_pool;

/* The parameters must have their bases. The spare memory holds `spare_bytes` of unsharded gradients, or one block's
 * whole gradients if those are more. */
void lm_gradient_pool_plan(lm_gradient_pool *pool, const lm_shards *shards, lm_plan *plan, int64_t spare_bytes);
void lm_gradient_pool_free(lm_gradient_pool *pool);

/* This gives each parameter's gradient its memory in pool->direction, projected if it has bases and otherwise whole. */
void lm_gradient_pool_assign(const lm_gradient_pool *pool);

bool lm_gradient_pool_projects(const lm_gradient_pool *pool, const lm_parameter *p);
/* This gives the projected gradient of a parameter that this rank owns, even while the whole one is assigned. */
lm_tensor lm_gradient_pool_projected(const lm_gradient_pool *pool, const lm_parameter *p);
