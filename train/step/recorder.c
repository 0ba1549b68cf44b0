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

/* An operand is one tensor of a job. The offsets are those of lm_tensor_use. */
typedef struct {
    size_t tensor_offset;
    unsigned how;
    size_t rounding_offset;
} operand;

#define AT(member) offsetof(lm_recorded_call, job.member)
/* An lm_adam_8bit_job begins with an lm_adam_job, so these offsets serve for both. */
#define ADAM_OPERANDS                                                                                                  \
    {AT(adam.weight), READS | WRITES | TAKES_STOCHASTIC, AT(adam.weight_rounding)},                                    \
        {AT(adam.m), READS | WRITES | TAKES_STOCHASTIC, AT(adam.m_rounding)},                                          \
        {AT(adam.v), READS | WRITES | TAKES_STOCHASTIC, AT(adam.v_rounding)}, {AT(adam.gradient), READS | TAKES_BF16}, \
    {                                                                                                                  \
        AT(adam.rounded), WRITES                                                                                       \
    }
_Static_assert(AT(adam_8bit.adam) == AT(adam), "the two kinds of Adam share their offsets");

/* Each list ends with a zeroed operand. What a fill or a formula does to its tensors depends on the job. */
static const operand operands[][LM_FORMULA_TENSORS + 1] = {
    [LM_CALL_PROBE] = {{AT(summary.x), READS | TAKES_BF16}},
    [LM_CALL_SUMMARY] = {{AT(summary.out), WRITES}, {AT(summary.x), READS | TAKES_BF16}},
    [LM_CALL_SUM] = {{AT(sum.total), READS | WRITES}, {AT(sum.x), READS}},
    [LM_CALL_GATHER] = {{AT(sparse.values), READS | WRITES}, {AT(sparse.dense), READS}, {AT(sparse.indices), READS}},
    [LM_CALL_SCATTER_ADD] = {{AT(sparse.values), READS},
                             {AT(sparse.dense), READS | WRITES},
                             {AT(sparse.indices), READS}},
    [LM_CALL_MATMUL] = {{AT(matmul.c), READS | WRITES}, {AT(matmul.a), READS}, {AT(matmul.b), READS}},
    [LM_CALL_SVD] = {{AT(svd.left), WRITES}, {AT(svd.right), WRITES}, {AT(svd.x), READS}},
    [LM_CALL_EIGH] = {{AT(eigh.vectors), WRITES}, {AT(eigh.values), WRITES}, {AT(eigh.x), READS}},
    [LM_CALL_QR] = {{AT(qr.q), WRITES}, {AT(qr.r), WRITES}, {AT(qr.r_inverse), WRITES}, {AT(qr.x), READS}},
    [LM_CALL_BATCHED_QR] = {{AT(qr.q), WRITES}, {AT(qr.r), WRITES}, {AT(qr.r_inverse), WRITES}, {AT(qr.x), READS}},
    [LM_CALL_ADAM] = {ADAM_OPERANDS},
    [LM_CALL_ADAM_8BIT] = {ADAM_OPERANDS,
                           {AT(adam_8bit.m_scales), READS | WRITES},
                           {AT(adam_8bit.v_scales), READS | WRITES}},
};

/* A part of a buffer is not written in place, since its elements would take other draws than they do in the whole. */
static void use(const lm_recorder *r, lm_recorded_call *call, operand o) {
    const lm_tensor *tensor = (const lm_tensor *)((const char *)call + o.tensor_offset);
    if (!tensor->data) return;
    const lm_recorded_buffer *buffer = &r->buffers[lm_buffer_index(*tensor)];
    bool is_whole = tensor->rows * tensor->cols == buffer->handle.rows * buffer->handle.cols;
    bool takes_buffer = o.how & (buffer->rounding.stochastic ? TAKES_STOCHASTIC : TAKES_NEAREST);
    call->uses[call->use_count++] =
        (lm_tensor_use){.buffer = lm_buffer_index(*tensor),
                        .tensor_offset = (int16_t)o.tensor_offset,
                        .rounding_offset = (int16_t)o.rounding_offset,
                        .reads = o.how & READS,
                        .writes = o.how & WRITES,
                        .writes_zeros = o.how & WRITES_ZEROS,
                        .works_in_place = takes_buffer && tensor->dtype == LM_F32 && (is_whole || !(o.how & WRITES))};
}

static void use_tensors(const lm_recorder *r, lm_recorded_call *call) {
    if (call->kind == LM_CALL_FILL) {
        bool zeros = call->job.fill.kind == LM_FILL_CONSTANT && call->job.fill.offset == 0;
        use(r, call, (operand){AT(fill.x), WRITES | (zeros ? WRITES_ZEROS | TAKES_BF16 : TAKES_NEAREST)});
    } else if (call->kind == LM_CALL_FORMULA) {
        const lm_formula *f = &call->job.formula;
        unsigned how[LM_FORMULA_TENSORS] = {0};
        for (const lm_instruction *next = f->instructions; next < f->instructions + f->instruction_count; next++)
            if (next->operation <= LM_OP_STORE) how[next->tensor] |= next->operation == LM_OP_LOAD ? READS : WRITES;
        for (int t = 0; t < LM_FORMULA_TENSORS; t++)
            if (how[t]) use(r, call, (operand){AT(formula.tensors[t]), how[t] | TAKES_BF16, AT(formula.roundings[t])});
    }
    for (const operand *o = operands[call->kind]; o->how; o++)
        use(r, call, *o);
}

static void record(lm_device *device, lm_call_kind kind, const void *jobs, size_t job_bytes, int64_t count) {
    lm_recorder *r = device->state;
    for (int64_t i = 0; i < count; i++) {
        r->calls = lm_grow(r->calls, &r->call_capacity, r->call_count + 1, sizeof *r->calls);
        lm_recorded_call *call = &r->calls[r->call_count++];
        call->kind = kind;
        call->job_bytes = (int)job_bytes;
        call->use_count = 0;
        call->is_own_work = r->is_own_work;
        memcpy(&call->job, (const char *)jobs + i * job_bytes, job_bytes);
        use_tensors(r, call);
        lm_batching_add_last_call(r);
    }
}

static void multi_fill(lm_device *device, const lm_fill_job *jobs, int64_t count) {
    record(device, LM_CALL_FILL, jobs, sizeof *jobs, count);
}

static void compute(lm_device *device, const lm_formula *jobs, int64_t count) {
    record(device, LM_CALL_FORMULA, jobs, sizeof *jobs, count);
}

static void multi_summarize(lm_device *device, const lm_summary_job *jobs, int64_t count) {
    record(device, LM_CALL_SUMMARY, jobs, sizeof *jobs, count);
}

static void add_sums(lm_device *device, const lm_sum_job *jobs, int64_t count) {
    record(device, LM_CALL_SUM, jobs, sizeof *jobs, count);
}

static void gather(lm_device *device, const lm_sparse_job *jobs, int64_t count) {
    record(device, LM_CALL_GATHER, jobs, sizeof *jobs, count);
}

static void scatter_add(lm_device *device, const lm_sparse_job *jobs, int64_t count) {
    record(device, LM_CALL_SCATTER_ADD, jobs, sizeof *jobs, count);
}

static void adam(lm_device *device, const lm_adam_job *jobs, int64_t count) {
    record(device, LM_CALL_ADAM, jobs, sizeof *jobs, count);
}

static void adam_8bit(lm_device *device, const lm_adam_8bit_job *jobs, int64_t count) {
    record(device, LM_CALL_ADAM_8BIT, jobs, sizeof *jobs, count);
}

static void matmul(lm_device *device, lm_tensor c, lm_tensor a, lm_tensor b, lm_product product) {
    record(device, LM_CALL_MATMUL, &(lm_matmul_job){c, a, b, product}, sizeof(lm_matmul_job), 1);
}

/* SVD, eigh and QR ignore the caller's workspace, since a batch runs in the recorder's own. */
static void singular_vectors(lm_device *device, const lm_svd_job *jobs, int64_t count, lm_tensor workspace) {
    (void)workspace;
    record(device, LM_CALL_SVD, jobs, sizeof *jobs, count);
}

static void eigh(lm_device *device, const lm_eigh_job *jobs, int64_t count, lm_tensor workspace) {
    (void)workspace;
    record(device, LM_CALL_EIGH, jobs, sizeof *jobs, count);
}

static void qr(lm_device *device, const lm_qr_job *job, lm_tensor workspace) {
    (void)workspace;
    record(device, LM_CALL_QR, job, sizeof *job, 1);
}

static void batched_qr(lm_device *device, const lm_qr_job *jobs, int64_t count, lm_tensor workspace) {
    (void)workspace;
    record(device, LM_CALL_BATCHED_QR, jobs, sizeof *jobs, count);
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
                            .batched_qr = batched_qr,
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

void lm_recorder_probe(lm_recorder *r, lm_summary_job job) {
    record(&r->device, LM_CALL_PROBE, &job, sizeof job, 1);
}

bool lm_recorder_was_written(const lm_recorder *r, lm_tensor handle) {
    return r->buffers[lm_buffer_index(handle)].was_written;
}
