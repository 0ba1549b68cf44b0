#include "train/step/recorder.h"

#include <stdlib.h>

#include "common/base/memory.h"
#include "kernels/single_jobs.h"
#include "train/step/batching.h"

/* These flags say how a call uses a tensor. The TAKES flags say that the operation can work on a bf16 buffer in place
 * of an fp32 one, if the buffer has that rounding. */
enum {
    READS = 1 << 0,
    WRITES = 1 << 1,
    WRITES_ZEROS = 1 << 2,
    TAKES_NEAREST = 1 << 3,
    TAKES_STOCHASTIC = 1 << 4,
    TAKES_BF16 = TAKES_NEAREST | TAKES_STOCHASTIC,
};

static lm_recorded_call *begin_call(lm_device *device, lm_call_kind kind, const void *job, size_t job_bytes) {
    lm_recorder *r = device->state;
    r->calls = lm_grow(r->calls, &r->call_capacity, r->call_count + 1, sizeof *r->calls);
    lm_recorded_call *call = &r->calls[r->call_count++];
    call->kind = kind;
    call->job_bytes = (int)job_bytes;
    call->use_count = 0;
    call->is_own_turn = r->is_own_turn;
    memcpy(&call->job, job, job_bytes);
    return call;
}

/* `tensor` and `rounding` lie in the last call's job. A part of a buffer is not written in place, since its elements
 * would take other draws than they do in the whole. */
static void use_rounded(lm_device *device, const lm_tensor *tensor, unsigned how, const lm_rounding *rounding) {
    const lm_recorder *r = device->state;
    lm_recorded_call *call = &r->calls[r->call_count - 1];
    if (!tensor->data) return;
    const lm_recorded_buffer *buffer = &r->buffers[lm_buffer_index(*tensor)];
    bool is_whole = tensor->rows * tensor->cols == buffer->handle.rows * buffer->handle.cols;
    bool takes_buffer = how & (buffer->rounding.stochastic ? TAKES_STOCHASTIC : TAKES_NEAREST);
    const char *job = (const char *)&call->job;
    call->uses[call->use_count++] =
        (lm_tensor_use){.buffer = lm_buffer_index(*tensor),
                        .tensor_offset = (int16_t)((const char *)tensor - job),
                        .rounding_offset = (int16_t)(rounding ? (const char *)rounding - job : -1),
                        .reads = how & READS,
                        .writes = how & WRITES,
                        .writes_zeros = how & WRITES_ZEROS,
                        .works_in_place = takes_buffer && tensor->dtype == LM_F32 && (is_whole || !(how & WRITES))};
}

static void use(lm_device *device, const lm_tensor *tensor, unsigned how) {
    use_rounded(device, tensor, how, NULL);
}

static void multi_fill(lm_device *device, const lm_fill_job *jobs, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        const lm_fill_job *job = &begin_call(device, LM_CALL_FILL, &jobs[i], sizeof *job)->job.fill;
        bool zeros = job->kind == LM_FILL_CONSTANT && job->offset == 0;
        use(device, &job->x, WRITES | (zeros ? WRITES_ZEROS | TAKES_BF16 : TAKES_NEAREST));
        lm_batching_add_last_call(device->state);
    }
}

static void compute(lm_device *device, const lm_formula *formulas, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        const lm_formula *f = &begin_call(device, LM_CALL_FORMULA, &formulas[i], sizeof *f)->job.formula;
        unsigned how[LM_FORMULA_TENSORS] = {0};
        for (const lm_instruction *next = f->instructions; next < f->instructions + f->instruction_count; next++)
            if (next->operation <= LM_OP_STORE) how[next->tensor] |= next->operation == LM_OP_LOAD ? READS : WRITES;
        for (int t = 0; t < LM_FORMULA_TENSORS; t++)
            if (how[t]) use_rounded(device, &f->tensors[t], how[t] | TAKES_BF16, &f->roundings[t]);
        lm_batching_add_last_call(device->state);
    }
}

static void multi_summarize(lm_device *device, const lm_summary_job *jobs, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        const lm_summary_job *job = &begin_call(device, LM_CALL_SUMMARY, &jobs[i], sizeof *job)->job.summary;
        use(device, &job->out, WRITES);
        use(device, &job->x, READS | TAKES_BF16);
        lm_batching_add_last_call(device->state);
    }
}

static void add_sums(lm_device *device, const lm_sum_job *jobs, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        const lm_sum_job *job = &begin_call(device, LM_CALL_SUM, &jobs[i], sizeof *job)->job.sum;
        use(device, &job->total, READS | WRITES);
        use(device, &job->x, READS);
        lm_batching_add_last_call(device->state);
    }
}

static void record_sparse(lm_device *device, lm_call_kind kind, const lm_sparse_job *jobs, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        const lm_sparse_job *job = &begin_call(device, kind, &jobs[i], sizeof *job)->job.sparse;
        use(device, &job->values, kind == LM_CALL_GATHER ? READS | WRITES : READS);
        use(device, &job->dense, kind == LM_CALL_GATHER ? READS : READS | WRITES);
        use(device, &job->indices, READS);
        lm_batching_add_last_call(device->state);
    }
}

static void gather(lm_device *device, const lm_sparse_job *jobs, int64_t count) {
    record_sparse(device, LM_CALL_GATHER, jobs, count);
}

static void scatter_add(lm_device *device, const lm_sparse_job *jobs, int64_t count) {
    record_sparse(device, LM_CALL_SCATTER_ADD, jobs, count);
}

static void matmul(lm_device *device, lm_tensor c, lm_tensor a, lm_tensor b, lm_product product) {
    const lm_matmul_job *job =
        &begin_call(device, LM_CALL_MATMUL, &(lm_matmul_job){c, a, b, product}, sizeof *job)->job.matmul;
    use(device, &job->c, READS | WRITES);
    use(device, &job->a, READS);
    use(device, &job->b, READS);
    lm_batching_add_last_call(device->state);
}

/* SVD, eigh and QR ignore the caller's workspace, since a batch runs in the recorder's own. */
static void singular_vectors(lm_device *device, const lm_svd_job *jobs, int64_t count, lm_tensor workspace) {
    (void)workspace;
    for (int64_t i = 0; i < count; i++) {
        const lm_svd_job *job = &begin_call(device, LM_CALL_SVD, &jobs[i], sizeof *job)->job.svd;
        use(device, &job->left, WRITES);
        use(device, &job->right, WRITES);
        use(device, &job->x, READS);
        lm_batching_add_last_call(device->state);
    }
}

static void eigh(lm_device *device, const lm_eigh_job *jobs, int64_t count, lm_tensor workspace) {
    (void)workspace;
    for (int64_t i = 0; i < count; i++) {
        const lm_eigh_job *job = &begin_call(device, LM_CALL_EIGH, &jobs[i], sizeof *job)->job.eigh;
        use(device, &job->vectors, WRITES);
        use(device, &job->values, WRITES);
        use(device, &job->x, READS);
        lm_batching_add_last_call(device->state);
    }
}

static void qr(lm_device *device, const lm_qr_job *given, lm_tensor workspace) {
    (void)workspace;
    const lm_qr_job *job = &begin_call(device, LM_CALL_QR, given, sizeof *job)->job.qr;
    use(device, &job->q, WRITES);
    use(device, &job->r, WRITES);
    use(device, &job->r_inverse, WRITES);
    use(device, &job->x, READS);
    lm_batching_add_last_call(device->state);
}

static void use_adam_tensors(lm_device *device, const lm_adam_job *job) {
    use_rounded(device, &job->weight, READS | WRITES | TAKES_STOCHASTIC, &job->weight_rounding);
    use_rounded(device, &job->m, READS | WRITES | TAKES_STOCHASTIC, &job->m_rounding);
    use_rounded(device, &job->v, READS | WRITES | TAKES_STOCHASTIC, &job->v_rounding);
    use(device, &job->gradient, READS);
    use(device, &job->rounded, WRITES);
}

static void adam(lm_device *device, const lm_adam_job *jobs, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        use_adam_tensors(device, &begin_call(device, LM_CALL_ADAM, &jobs[i], sizeof *jobs)->job.adam);
        lm_batching_add_last_call(device->state);
    }
}

static void adam_8bit(lm_device *device, const lm_adam_8bit_job *jobs, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        const lm_adam_8bit_job *job = &begin_call(device, LM_CALL_ADAM_8BIT, &jobs[i], sizeof *job)->job.adam_8bit;
        use_adam_tensors(device, &job->adam);
        use(device, &job->m_scales, READS | WRITES);
        use(device, &job->v_scales, READS | WRITES);
        lm_batching_add_last_call(device->state);
    }
}

static void upload(lm_device *device, lm_tensor to, const void *host) {
    lm_recorder *r = device->state;
    lm_tensor real = lm_batching_run_for_host(r, to, true);
    if (real.data) r->target->upload(r->target, real, host);
}

static void download(lm_device *device, void *host, lm_tensor from) {
    lm_recorder *r = device->state;
    lm_tensor real = lm_batching_run_for_host(r, from, false);
    if (real.data)
        r->target->download(r->target, host, real);
    else
        memset(host, 0, (size_t)(from.rows * from.cols * lm_dtype_bytes(from.dtype)));
}

static void wait_for_target(lm_device *device) {
    lm_recorder *r = device->state;
    lm_batching_run_for_host(r, (lm_tensor){0}, false);
    if (!r->is_dry_run) r->target->wait(r->target);
}

void lm_recorder_open(lm_recorder *r, lm_device *target) {
    *r = (lm_recorder){.target = target};
    r->device = (lm_device){.comm = target->comm,
                            .state = r,
                            .upload = upload,
                            .download = download,
                            .wait = wait_for_target,
                            .multi_fill = multi_fill,
                            .add_sums = add_sums,
                            .compute = compute,
                            .multi_summarize = multi_summarize,
                            .gather = gather,
                            .scatter_add = scatter_add,
                            .matmul = matmul,
                            .batched_matmul = lm_matmul_one_by_one,
                            .singular_vectors = singular_vectors,
                            .eigh = eigh,
                            .qr = qr,
                            .adam = adam,
                            .adam_8bit = adam_8bit};
    lm_install_single_jobs(&r->device);
    lm_recorder_add_buffers(r, 1);
}

void lm_recorder_close(lm_recorder *r) {
    free(r->buffers);
    free(r->calls);
    free(r->used_buffers);
    free(r->jobs);
    *r = (lm_recorder){0};
}

int lm_recorder_add_buffers(lm_recorder *r, int count) {
    int first = (int)r->buffer_count;
    r->buffer_count += count;
    assert(r->buffer_count <= 1 << (LM_HANDLE_TAG_SHIFT - LM_HANDLE_OFFSET_BITS));
    r->buffers = lm_grow(r->buffers, &r->buffer_capacity, r->buffer_count, sizeof *r->buffers);
    memset(r->buffers + first, 0, (size_t)count * sizeof *r->buffers);
    return first;
}

static lm_tensor handle_of(int buffer, lm_dtype dtype, lm_tensor shape) {
    uintptr_t bits = (uintptr_t)1 << LM_HANDLE_TAG_SHIFT | (uintptr_t)buffer << LM_HANDLE_OFFSET_BITS;
    lm_tensor handle = {NULL, dtype, shape.rows, shape.cols, shape.stride};
    memcpy((void *)&handle.data, &bits, sizeof bits);
    return handle;
}

lm_tensor lm_recorder_add_scratch(lm_recorder *r, lm_dtype dtype, int64_t rows, int64_t cols) {
    int buffer = lm_recorder_add_buffers(r, 1);
    lm_tensor handle = handle_of(buffer, dtype, (lm_tensor){NULL, dtype, rows, cols, lm_aligned(cols)});
    r->buffers[buffer] = (lm_recorded_buffer){.handle = handle, .is_scratch = true};
    return handle;
}

lm_tensor lm_recorder_bind(lm_recorder *r, int buffer, lm_tensor stored, lm_dtype dtype, lm_rounding rounding) {
    if (stored.rows == 0) return (lm_tensor){0};
    assert(stored.dtype == dtype || (stored.dtype == LM_BF16 && dtype == LM_F32));
    assert(!r->buffers[buffer].usage.is_used);
    r->buffers[buffer] = (lm_recorded_buffer){handle_of(buffer, dtype, stored), stored, .rounding = rounding};
    return r->buffers[buffer].handle;
}

bool lm_recorder_was_written(const lm_recorder *r, lm_tensor handle) {
    return r->buffers[lm_buffer_index(handle)].was_written;
}
