#include "train/optimizers/workspace.h"

#include <stdlib.h>

#include "common/base/memory.h"

enum { ALIGNMENT = 256, QUEUED_A_SLOT = 4 };

struct lm_scratch_entry {
    lm_tensor *tensor;
    int64_t offset;
};

struct lm_shared_result {
    lm_tensor flat;
    bool own;
};

void lm_workspace_begin_user(lm_workspace *w) {
    w->next_offset = 0;
}

void lm_workspace_add(lm_workspace *w, lm_tensor *tensor, lm_dtype dtype, int64_t rows, int64_t cols) {
    *tensor = (lm_tensor){.dtype = dtype, .rows = rows, .cols = cols, .stride = lm_aligned(cols)};
    w->entries = lm_grow(w->entries, &w->entry_capacity, w->entry_count + 1, sizeof *w->entries);
    w->entries[w->entry_count++] = (lm_scratch_entry){tensor, w->next_offset};
    w->next_offset += lm_ceil_div(rows * tensor->stride * lm_dtype_bytes(dtype), ALIGNMENT) * ALIGNMENT;
    w->scratch_bytes = lm_max(w->scratch_bytes, w->next_offset);
}

void lm_workspace_reserve_svd(lm_workspace *w, int64_t rows, int64_t cols, int64_t vectors, int64_t jobs) {
    w->factoring_bytes = lm_max(w->factoring_bytes, w->device->svd_bytes(w->device, rows, cols, vectors, jobs));
}

void lm_workspace_reserve_qr(lm_workspace *w, int64_t rows, int64_t cols) {
    w->factoring_bytes = lm_max(w->factoring_bytes, w->device->qr_bytes(w->device, rows, cols));
}

void lm_workspace_plan(lm_workspace *w, lm_plan *plan, int64_t slots) {
    if (w->scratch_bytes > 0) lm_plan_add(plan, &w->scratch, LM_MEMORY_WORKSPACE, LM_U8, 1, w->scratch_bytes);
    if (w->factoring_bytes > 0) lm_plan_add(plan, &w->factoring, LM_MEMORY_WORKSPACE, LM_U8, 1, w->factoring_bytes);
    w->queue_capacity = QUEUED_A_SLOT * slots;
    w->adam_jobs = lm_alloc(w->queue_capacity, sizeof *w->adam_jobs);
    w->svd_jobs = lm_alloc(w->queue_capacity, sizeof *w->svd_jobs);
    w->results = lm_alloc(w->queue_capacity, sizeof *w->results);
}

void lm_workspace_prepare(lm_workspace *w) {
    for (int64_t i = 0; i < w->entry_count; i++)
        w->entries[i].tensor->data = lm_element(w->scratch, 0, w->entries[i].offset);
}

void lm_workspace_free(lm_workspace *w) {
    free(w->entries);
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
    w->own_turn = w->turns++ % ranks->count == ranks->rank;
    return w->own_turn;
}

void lm_share(lm_workspace *w, lm_tensor result) {
    assert(result.dtype == LM_F32 && w->result_count < w->queue_capacity);
    if (w->device->ranks->count == 1) return;
    int64_t elements = result.rows * result.stride;
    w->results[w->result_count++] = (lm_shared_result){{result.data, LM_F32, 1, elements, elements}, w->own_turn};
}

/* A sum to which the others give zeros is a broadcast. */
void lm_finish_turns(lm_workspace *w) {
    lm_device *device = w->device;
    lm_run_queued(w);
    for (const lm_shared_result *result = w->results; result < w->results + w->result_count; result++) {
        if (!result->own) device->fill(device, result->flat, 0);
        device->exchange(device, &(lm_transfer){LM_SUM_FOR_ALL, 0, result->flat}, 1);
    }
    if (w->result_count > 0) device->await_exchange(device, device->exchange(device, NULL, 0));
    w->turns = w->result_count = 0;
}
