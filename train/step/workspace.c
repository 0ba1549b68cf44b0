#include "train/step/workspace.h"

#include <stdlib.h>

#include "common/base/memory.h"

enum { QUEUED_A_SLOT = 4 };

void lm_workspace_begin_user(lm_workspace *w) {
    lm_room_begin_user(&w->scratch);
}

void lm_workspace_add(lm_workspace *w, lm_tensor *tensor, lm_dtype dtype, int64_t rows, int64_t cols) {
    lm_room_add(w->plan, &w->scratch, tensor, dtype, rows, cols);
}

void lm_workspace_reserve_svd(lm_workspace *w, int64_t rows, int64_t cols, int64_t vectors, int64_t jobs) {
    w->factoring_bytes = lm_max(w->factoring_bytes, w->device->svd_bytes(w->device, rows, cols, vectors, jobs));
}

void lm_workspace_reserve_qr(lm_workspace *w, int64_t rows, int64_t cols) {
    w->factoring_bytes = lm_max(w->factoring_bytes, w->device->qr_bytes(w->device, rows, cols));
}

static void add_bytes(const lm_workspace *w, lm_tensor *tensor, int64_t bytes) {
    if (bytes > 0) lm_plan_add_transient(w->plan, tensor, LM_MEMORY_WORKSPACE, LM_U8, 1, bytes);
}

void lm_workspace_plan(lm_workspace *w, int64_t slots) {
    lm_room_begin_user(&w->plan->transient);
    add_bytes(w, &w->scratch.memory, w->scratch.bytes);
    add_bytes(w, &w->copies.memory, w->copies.bytes);
    add_bytes(w, &w->factoring, w->factoring_bytes);
    w->queue_capacity = QUEUED_A_SLOT * slots;
    w->adam_jobs = lm_alloc(w->queue_capacity, sizeof *w->adam_jobs);
    w->svd_jobs = lm_alloc(w->queue_capacity, sizeof *w->svd_jobs);
    w->results = lm_alloc(w->queue_capacity, sizeof *w->results);
}

void lm_workspace_free(lm_workspace *w) {
    free(w->adam_jobs);
    free(w->svd_jobs);
    free(w->results);
    *w = (lm_workspace){0};
}

void lm_qr(const lm_workspace *w, lm_qr_job job) {
    w->device->qr(w->device, &job, w->factoring);
}

void lm_svd(const lm_workspace *w, lm_svd_job job) {
    w->device->singular_vectors(w->device, &job, 1, w->factoring);
}

void lm_queue_adam(lm_workspace *w, lm_adam_job job) {
    assert(w->adam_job_count < w->queue_capacity);
    w->adam_jobs[w->adam_job_count++] = job;
}

void lm_queue_svd(lm_workspace *w, lm_svd_job job) {
    assert(w->svd_job_count < w->queue_capacity);
    w->svd_jobs[w->svd_job_count++] = job;
}

void lm_run_queued(lm_workspace *w) {
    if (w->svd_job_count > 0) w->device->singular_vectors(w->device, w->svd_jobs, w->svd_job_count, w->factoring);
    if (w->adam_job_count > 0) w->device->adam(w->device, w->adam_jobs, w->adam_job_count);
    w->svd_job_count = w->adam_job_count = 0;
}

bool lm_take_turn(lm_workspace *w) {
    const lm_ranks *ranks = w->device->ranks;
    return !w->takes_turns || w->turns++ % ranks->count == ranks->rank;
}

void lm_share(lm_workspace *w, lm_tensor result) {
    int ranks = w->device->ranks->count;
    assert(w->result_count < w->queue_capacity);
    if (w->takes_turns && ranks > 1)
        w->results[w->result_count++] =
            (lm_transfer){LM_COPY_FROM_ROOT, (int)((w->turns - 1) % ranks), lm_flattened(result)};
}

void lm_finish_turns(lm_workspace *w) {
    lm_device *device = w->device;
    lm_run_queued(w);
    if (w->result_count > 0) device->await_exchange(device, device->exchange(device, w->results, w->result_count));
    w->turns = w->result_count = 0;
}
