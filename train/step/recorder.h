/* The recorder turns the step that a method writes for one tensor into multi-tensor launches, as PyTorch's foreach
 * optimizers have.
 *
 * A method calls `device`, which only records. Once a batch of modules has been recorded, batching.c gives the real
 * device one list for all calls that are of one kind and do not depend on each other. The results are those of running
 * every call in its order.
 *
 * The tensors that a method sees are handles: `data` is no address, but names a buffer and an offset in it, so views
 * work as usual. That lets the recorder see what depends on what, give every module of a batch its own scratch, and
 * decide afterwards whether a bf16 tensor can be stepped in place or needs an fp32 copy. */
#pragma once

#include "kernels/device.h"

typedef struct lm_recorded_buffer lm_recorded_buffer;
typedef struct lm_recorded_call lm_recorded_call;

/* An open recorder must not move, since its device points back to it. */
typedef struct {
    /* This table has `upload`, `download`, `wait`, the operations from multi_fill to batched_qr, `adam` and
     * `adam_8bit`. The first three run what has been recorded, so they end the batch. */
    lm_device device;
    lm_device *target;          /* The recorded calls run on this device. */
    lm_tensor arena;            /* These [1, bytes] hold a batch's scratch and fp32 copies, and so limit its size. */
    lm_tensor linalg_workspace; /* SVD, QR and eigh work in these [1, bytes]. */
    bool prefers_cache;         /* Each module runs at once, while it is in the CPU's cache. */
    bool splits_matmuls;        /* Every matmul runs alone, so that its bits do not depend on the batch. */
    bool keeps_batch_open;      /* The caller has sized the batch, and nothing ends it before lm_batching_flush. */
    bool is_dry_run;            /* Nothing runs, and `download` gives zeros. */
    bool has_overflowed;        /* A module has needed more than the arena, and that has been logged. */

    /* While the ranks divide the work (lm_take_turn), their batches differ. A matmul that all of them repeat then runs
     * alone, or it could round differently on each and their weights would drift apart. */
    bool ranks_differ, is_own_work;

    lm_recorded_buffer *buffers;
    int64_t buffer_count, buffer_capacity;

    /* The remaining members describe the open batch. */
    lm_recorded_call *calls;
    int64_t call_count, call_capacity, calls_before_module;
    int *used_buffers; /* The buffers are listed in the order of their first use. */
    int64_t used_count, used_capacity, used_before_module;
    int64_t needed_bytes, assigned_bytes; /* The batch needs this much of the arena, and has been given this much. */
    bool has_started;                     /* Some of the last module's calls have run. */
    void *jobs;                           /* One launch's list of jobs is put together here. */
    int64_t jobs_capacity;                /* This counts bytes. */
} lm_recorder;

void lm_recorder_open(lm_recorder *recorder, lm_device *target);
void lm_recorder_close(lm_recorder *recorder);

/* This returns the handle of new scratch. A module must write scratch before it reads it, or the device fails, and the
 * content lasts until lm_batching_end_module. */
lm_tensor lm_recorder_add_scratch(lm_recorder *recorder, lm_dtype dtype, int64_t rows, int64_t cols);
/* This adds `count` buffers for lm_recorder_bind, and returns the index of the first. */
int lm_recorder_add_buffers(lm_recorder *recorder, int count);
/* This makes a buffer stand for `stored`, and returns its handle, which is absent if `stored` has no rows. If `dtype`
 * is fp32 and `stored` is bf16, the calls of one batch see fp32 values, and the last of those are stored
 * by `rounding`. */
lm_tensor lm_recorder_bind(lm_recorder *recorder, int buffer, lm_tensor stored, lm_dtype dtype, lm_rounding rounding);
/* This records a probe, which summarizes job.x as it is at this point into job.out, a real tensor that no call uses.
 * The other calls get the same batches, launches and fp32 copies as they would without it. */
void lm_recorder_probe(lm_recorder *recorder, lm_summary_job job);
/* This says whether a call has written the handle's buffer since it was bound. */
bool lm_recorder_was_written(const lm_recorder *recorder, lm_tensor handle);
