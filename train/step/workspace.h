/* The workspace is what the slots of a step share: scratch memory, the recorder that batches their calls, and the
 * round-robin division of costly work among the ranks. */
#pragma once

#include "common/runtime/plan.h"
#include "train/step/recorder.h"

/* The replicas are the ranks that have the same slots as this one, and divide costly work on them: all ranks without
 * sharding, and one of each group under hybrid sharding. */
typedef struct {
    int index, count;
    lm_process_group group;
} lm_replicas;

#define LM_NO_REPLICAS ((lm_replicas){.count = 1})

/* An open workspace must not move. Its memory lies in the plan's transient arena, which the forward and backward passes
 * use too, so nothing in it lasts from one step to the next. */
typedef struct {
    lm_device *device; /* This is the recorder's device. */
    lm_recorder recorder;
    int64_t new_scratch_bytes, linalg_bytes;

    lm_replicas replicas;
    int64_t assignments; /* lm_take_turn has been called this often since lm_workspace_finish. */
    lm_collective *broadcasts;
    int64_t broadcast_count, broadcast_capacity;
} lm_workspace;

void lm_workspace_open(lm_workspace *workspace, lm_device *device, lm_replicas replicas);
void lm_workspace_close(lm_workspace *workspace);

/* This is lm_declare_scratch for any type. */
void lm_workspace_add(lm_workspace *workspace, lm_tensor *tensor, lm_dtype dtype, int64_t rows, int64_t cols);
/* This returns the bytes of the scratch that has been added since it was last called. */
int64_t lm_workspace_take_scratch_bytes(lm_workspace *workspace);

/* These reserve the memory for decomposing matrices up to this shape. A CPU decomposes up to `jobs` of them at once. */
void lm_workspace_reserve_svd(lm_workspace *workspace, int64_t rows, int64_t cols, int64_t vectors, int64_t jobs);
void lm_workspace_reserve_eigh(lm_workspace *workspace, int64_t side, int64_t jobs);
void lm_workspace_reserve_qr(lm_workspace *workspace, int64_t rows, int64_t cols);

/* This adds the recorder's arena and the reserved memory to the plan. */
void lm_workspace_plan(lm_workspace *workspace, lm_plan *plan, int64_t arena_bytes);

/* These record a decomposition, which runs in the reserved memory. kernels/device.h defines the jobs. */
void lm_svd(const lm_workspace *workspace, lm_svd_job job);
void lm_eigh(const lm_workspace *workspace, lm_eigh_job job);
void lm_qr(const lm_workspace *workspace, lm_qr_job job);
/* This QR shares a launch with those of other tensors, so it suits one that a method takes in every step. */
void lm_batched_qr(const lm_workspace *workspace, lm_qr_job job);

/* This assigns a piece of costly work to one rank, round-robin, which also keeps unlike GPUs from choosing unlike
 * singular vectors. Every rank that has the slot calls it, and the one that gets true does the work. The others must
 * record no matmul until they have called lm_share. */
bool lm_take_turn(lm_workspace *workspace);
/* Every rank calls this for each result of the last piece of work: a whole state or weight, or the gradient's memory.
 * The rank that did the work broadcasts it, once the present hook has been called for the whole batch of slots. */
void lm_share(lm_workspace *workspace, lm_tensor result);
/* This collective runs what has been recorded, broadcasts the shared results, and returns their bytes. */
int64_t lm_workspace_finish(lm_workspace *workspace);
