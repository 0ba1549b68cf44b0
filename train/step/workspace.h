/* What the slots of an update share: scratch memory, work that is queued to run together, and the ranks' turns. */
#pragma once

#include "common/runtime/plan.h"

/* Zeroed, with `device` and `plan` set, means empty. Its memory is the plan's transient room. */
typedef struct {
    lm_device *device;
    lm_plan *plan;
    lm_room scratch;
    lm_room copies;      /* in fp32, of the open slots' bf16 weights and state */
    lm_tensor factoring; /* [1, bytes] */
    int64_t factoring_bytes;

    int64_t queue_capacity;
    lm_adam_job *adam_jobs;
    lm_svd_job *svd_jobs;
    lm_transfer *results;
    int64_t adam_job_count, svd_job_count, result_count;
    bool takes_turns; /* every rank has every slot */
    int64_t turns;
} lm_workspace;

/* Tensors added from here on lie beside each other, and over the earlier ones. */
void lm_workspace_begin_user(lm_workspace *workspace);
/* As lm_plan_add, but the content is undefined. */
void lm_workspace_add(lm_workspace *workspace, lm_tensor *tensor, lm_dtype dtype, int64_t rows, int64_t cols);
/* Room for `vectors` singular vectors of this shape, and for up to `jobs` of those at once. */
void lm_workspace_reserve_svd(lm_workspace *workspace, int64_t rows, int64_t cols, int64_t vectors, int64_t jobs);
void lm_workspace_reserve_qr(lm_workspace *workspace, int64_t rows, int64_t cols);
void lm_workspace_plan(lm_workspace *workspace, int64_t slots);
void lm_workspace_free(lm_workspace *workspace);

void lm_qr(const lm_workspace *workspace, lm_qr_job job);
void lm_svd(const lm_workspace *workspace, lm_svd_job job);

/* Queued jobs name no scratch. */
void lm_queue_adam(lm_workspace *workspace, lm_adam_job job);
void lm_queue_svd(lm_workspace *workspace, lm_svd_job job);
void lm_run_queued(lm_workspace *workspace);

/* The ranks take turns at costly work, which also keeps unlike cards from choosing unlike singular vectors. Every rank
 * that has the slot asks, and the one that is told true does the work. */
bool lm_take_turn(lm_workspace *workspace);
/* On every rank: names a result of the last turn, a whole fp32 state or weight. */
void lm_share(lm_workspace *workspace, lm_tensor result);
/* Collective. Runs what is queued, and gives every rank the results. */
void lm_finish_turns(lm_workspace *workspace);
