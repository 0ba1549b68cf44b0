/* What the slots of an update share: scratch memory, the recorder that batches their calls, and the division of costly
 * work among the ranks. */
#pragma once

#include "common/runtime/plan.h"
#include "train/step/recorder.h"

/* It must not move once it is open. Its memory lies in the plan's transient room. */
typedef struct {
    lm_device *device; /* the recorder's */
    lm_recorder recorder;
    int64_t new_scratch_bytes, linalg_bytes;

    bool takes_turns; /* there are several ranks, and each has every slot */
    int64_t turns;
    lm_collective *shares;
    int64_t share_count, share_capacity;
} lm_workspace;

void lm_workspace_open(lm_workspace *workspace, lm_device *device, bool takes_turns);
void lm_workspace_close(lm_workspace *workspace);

/* This is lm_declare_scratch for any type. */
void lm_workspace_add(lm_workspace *workspace, lm_tensor *tensor, lm_dtype dtype, int64_t rows, int64_t cols);
/* Gives the bytes of the scratch that was added since the last call. */
int64_t lm_workspace_take_scratch_bytes(lm_workspace *workspace);

/* These reserve the memory for factoring matrices up to this shape. A CPU factors up to `jobs` of them at once. */
void lm_workspace_reserve_svd(lm_workspace *workspace, int64_t rows, int64_t cols, int64_t vectors, int64_t jobs);
void lm_workspace_reserve_eigh(lm_workspace *workspace, int64_t side, int64_t jobs);
void lm_workspace_reserve_qr(lm_workspace *workspace, int64_t rows, int64_t cols);

void lm_workspace_plan(lm_workspace *workspace, lm_plan *plan, int64_t arena_bytes);

void lm_svd(const lm_workspace *workspace, lm_svd_job job);
void lm_eigh(const lm_workspace *workspace, lm_eigh_job job);
void lm_qr(const lm_workspace *workspace, lm_qr_job job);

/* The ranks take turns at costly work, which also keeps unlike cards from choosing unlike singular vectors. Every rank
 * that has the slot asks, and the one that is told true does the work. Until lm_share, no other makes a matmul. */
bool lm_take_turn(lm_workspace *workspace);
/* Every rank names a result of the last turn: a whole state or weight, or the gradient's memory. It is broadcast from
 * the rank that took the turn once the present hook has been called for the whole batch of slots. */
void lm_share(lm_workspace *workspace, lm_tensor result);
/* Collective. Runs what is recorded, broadcasts the shared results, and gives their bytes. */
int64_t lm_workspace_finish(lm_workspace *workspace);
