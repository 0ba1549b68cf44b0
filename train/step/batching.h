/* Batching runs the calls that recorder.c has recorded. It cuts them into batches of modules that fit the arena, and
 * runs each batch in as few launches as it can. */
#pragma once

#include "train/step/recorder.h"

/* A handle has this tag in its top bits, which no address has, then the buffer's index, and then an offset in bytes. */
enum { LM_HANDLE_TAG_SHIFT = 62, LM_HANDLE_OFFSET_BITS = 40 };

/* Buffer 0 stands for all memory that is named by its real address. */
static inline int lm_buffer_index(lm_tensor t) {
    uintptr_t bits = (uintptr_t)t.data;
    return bits >> LM_HANDLE_TAG_SHIFT == 1 ? (int)(bits << 2 >> (2 + LM_HANDLE_OFFSET_BITS)) : 0;
}

static inline int64_t lm_handle_offset(lm_tensor handle) {
    return (int64_t)((uintptr_t)handle.data & ((1ull << LM_HANDLE_OFFSET_BITS) - 1));
}

/* A buffer's usage says what the open batch does with it. */
typedef struct {
    bool is_used, is_written;
    bool holds_rounded_values; /* The last write would lose bits if it went straight to bf16. */
    bool needs_memory;         /* The buffer is scratch, or it needs an fp32 copy. */
    bool owns_memory;          /* The arena was full, so the device has lent the memory. */
    void *memory;
    int read_level, write_level; /* These are the highest levels of the later calls that read it and that write it. */
} lm_buffer_usage;

struct lm_recorded_buffer {
    lm_tensor handle, stored;
    lm_rounding rounding;
    bool is_scratch, was_written;
    lm_buffer_usage usage;
};

/* Such a buffer is stored in bf16, and the method sees it as fp32. */
static inline bool lm_buffer_is_widened(const lm_recorded_buffer *buffer) {
    return !buffer->is_scratch && buffer->stored.dtype != buffer->handle.dtype;
}

typedef enum {
    LM_CALL_PROBE, /* This comes first, since a probe runs before the other calls of its level. */
    LM_CALL_FILL,
    LM_CALL_FORMULA,
    LM_CALL_SUMMARY,
    LM_CALL_SUM,
    LM_CALL_GATHER,
    LM_CALL_SCATTER_ADD,
    LM_CALL_MATMUL,
    LM_CALL_SVD,
    LM_CALL_EIGH,
    LM_CALL_QR,
    LM_CALL_BATCHED_QR,
    LM_CALL_ADAM,
    LM_CALL_ADAM_8BIT,
} lm_call_kind;

/* A use describes one tensor of a call. Its offsets are in bytes from the start of the call. */
typedef struct {
    int buffer;
    int16_t tensor_offset;
    int16_t rounding_offset; /* This is 0 if the job has no rounding for the tensor. */
    bool reads, writes;
    bool writes_zeros;   /* The call writes only zeros, which every type holds exactly. */
    bool works_in_place; /* The operation can take this view of a bf16 buffer as it is stored. */
} lm_tensor_use;

struct lm_recorded_call {
    lm_call_kind kind;
    int job_bytes, use_count;
    bool is_own_work; /* No other rank makes this call. */
    lm_tensor_use uses[LM_FORMULA_TENSORS];
    union {
        lm_fill_job fill;
        lm_formula formula;
        lm_summary_job summary;
        lm_sum_job sum;
        lm_sparse_job sparse;
        lm_matmul_job matmul;
        lm_svd_job svd;
        lm_eigh_job eigh;
        lm_qr_job qr;
        lm_adam_job adam;
        lm_adam_8bit_job adam_8bit;
    } job;
};

/* This returns the bytes of the arena that a tensor takes. */
int64_t lm_arena_bytes(lm_tensor tensor);

/* This adds the last recorded call to the open batch. */
void lm_batching_add_last_call(lm_recorder *recorder);
/* This ends the calls that share their scratch. Batches are cut only here, so it may run some calls. */
void lm_batching_end_module(lm_recorder *recorder);
/* This ends a module of a dry run, and returns the bytes of the fp32 copies that it needs. */
int64_t lm_batching_discard_module(lm_recorder *recorder);

/* This runs what has been recorded and leaves the batch open, so what it has written stays in fp32 for later calls. */
void lm_batching_run(lm_recorder *recorder);
/* This runs what has been recorded before an upload or a download, while the present module keeps its memory. It
 * returns the real tensor behind `handle`, in the handle's type, or an absent one if nothing can run. */
lm_tensor lm_batching_run_for_host(lm_recorder *recorder, lm_tensor handle, bool writes);
/* This runs what has been recorded, stores the fp32 copies, and closes the batch. A mistake in a recorded call becomes
 * the target's failure. */
void lm_batching_flush(lm_recorder *recorder);

/* This returns the memory behind a handle that is not scratch, which a broadcast may overwrite once all calls have run.
 * It is the fp32 copy while keeps_batch_open is set, and otherwise the stored tensor. */
lm_tensor lm_batching_expose(lm_recorder *recorder, lm_tensor handle);
