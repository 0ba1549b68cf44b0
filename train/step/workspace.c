#include "train/step/workspace.h"

#include <stdlib.h>

#include "common/base/memory.h"
#include "train/step/batching.h"

void lm_workspace_open(lm_workspace *w, lm_device *device, lm_replicas replicas) {
    *w = (lm_workspace){.device = &w->recorder.device, .replicas = replicas};
    lm_recorder_open(&w->recorder, device);
}

void lm_workspace_close(lm_workspace *w) {
    lm_recorder_close(&w->recorder);
    free(w->broadcasts);
    *w = (lm_workspace){0};
}

void lm_workspace_add(lm_workspace *w, lm_tensor *tensor, lm_dtype dtype, int64_t rows, int64_t cols) {
    *tensor = lm_recorder_add_scratch(&w->recorder, dtype, rows, cols);
    w->new_scratch_bytes += lm_arena_bytes(*tensor);
}

int64_t lm_workspace_take_scratch_bytes(lm_workspace *w) {
    int64_t bytes = w->new_scratch_bytes;
    w->new_scratch_bytes = 0;
    return bytes;
}

void lm_workspace_reserve_svd(lm_workspace *w, int64_t rows, int64_t cols, int64_t vectors, int64_t jobs) {
    lm_device *device = w->recorder.target;
    w->linalg_bytes = lm_max(w->linalg_bytes, device->svd_bytes(device, rows, cols, vectors, jobs));
}

void lm_workspace_reserve_eigh(lm_workspace *w, int64_t side, int64_t jobs) {
    lm_device *device = w->recorder.target;
    w->linalg_bytes = lm_max(w->linalg_bytes, device->eigh_bytes(device, side, jobs));
}

void lm_workspace_reserve_qr(lm_workspace *w, int64_t rows, int64_t cols) {
    lm_device *device = w->recorder.target;
    w->linalg_bytes = lm_max(w->linalg_bytes, device->qr_bytes(device, rows, cols));
}

static void add_bytes(lm_plan *plan, lm_tensor *tensor, int64_t bytes) {
    if (bytes > 0) lm_plan_add_transient(plan, tensor, LM_MEMORY_WORKSPACE, LM_U8, 1, bytes);
}

void lm_workspace_plan(lm_workspace *w, lm_plan *plan, int64_t arena_bytes) {
    lm_arena_rewind(&plan->transient);
    add_bytes(plan, &w->recorder.arena, arena_bytes);
    add_bytes(plan, &w->recorder.linalg_workspace, w->linalg_bytes);
}

void lm_svd(const lm_workspace *w, lm_svd_job job) {
    w->device->singular_vectors(w->device, &job, 1, w->recorder.linalg_workspace);
}

void lm_eigh(const lm_workspace *w, lm_eigh_job job) {
    w->device->eigh(w->device, &job, 1, w->recorder.linalg_workspace);
}

void lm_qr(const lm_workspace *w, lm_qr_job job) {
    w->device->qr(w->device, &job, w->recorder.linalg_workspace);
}

void lm_batched_qr(const lm_workspace *w, lm_qr_job job) {
    w->device->batched_qr(w->device, &job, 1, w->recorder.linalg_workspace);
}

bool lm_take_turn(lm_workspace *w) {
    if (w->replicas.count == 1) return true;
    w->recorder.ranks_differ = true;
    w->recorder.is_own_work = w->assignments++ % w->replicas.count == w->replicas.index;
    return w->recorder.is_own_work || w->recorder.is_dry_run;
}

void lm_share(lm_workspace *w, lm_tensor result) {
    if (w->replicas.count == 1) return;
    w->recorder.is_own_work = false;
    w->broadcasts = lm_grow(w->broadcasts, &w->broadcast_capacity, w->broadcast_count + 1, sizeof *w->broadcasts);
    w->broadcasts[w->broadcast_count++] =
        (lm_collective){LM_BROADCAST, (int)((w->assignments - 1) % w->replicas.count), result, w->replicas.group};
}

int64_t lm_workspace_finish(lm_workspace *w) {
    lm_device *device = w->recorder.target;
    int64_t bytes = 0;
    if (w->recorder.keeps_batch_open)
        lm_batching_run(&w->recorder);
    else
        lm_batching_flush(&w->recorder);
    for (lm_collective *result = w->broadcasts; result < w->broadcasts + w->broadcast_count; result++) {
        /* An open batch shares the fp32 copy, which in a dry run has no memory to tell its type by. */
        lm_dtype declared = result->x.dtype;
        result->x = lm_flattened(lm_batching_expose(&w->recorder, result->x));
        bytes += result->x.cols * lm_dtype_bytes(w->recorder.keeps_batch_open ? declared : result->x.dtype);
    }
    if (w->broadcast_count > 0 && !w->recorder.is_dry_run)
        device->wait_collectives(device, device->start_collectives(device, w->broadcasts, w->broadcast_count));
    w->assignments = w->broadcast_count = 0;
    w->recorder.ranks_differ = false;
    return bytes;
}
