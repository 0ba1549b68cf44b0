/* Matmuls of one shape run as one batched GEMM of cuBLAS, which reads their addresses from arrays in device memory.
 * Those arrays are the same in every step, so they stay on the GPU, and only the first step uploads them. As in
 * matmul.c, c = a b is asked for as c^T = b^T a^T. */
#include "kernels/cuda/solver.h"

#include <cublas_v2.h>
#include <inttypes.h>
#include <stdlib.h>

#include "kernels/random.h"

enum {
    MOST_JOBS = 512, /* One call of cuBLAS takes at most this many. */
    OPERANDS = 3,
    ALIGNMENT = 16, /* cuBLAS cannot see the pointers, and assumes this alignment. */
    POINTERS = LM_CUDA_POINTER_BYTES / sizeof(void *),
    BUCKETS = 1 << 14,
    TILE = 128, /* One thread block computes a square of results with this side. */
    LONG_SUM = 8192,
};

/* This hash table finds the arrays that are on the GPU, by a copy of them on the host. */
struct lm_cuda_pointer_arrays {
    void *copy[POINTERS];
    int32_t used, entries;
    struct {
        int32_t first, count;
    } buckets[BUCKETS];
};

static void **device_pointers(const lm_device *device) {
    return (void **)((char *)lm_cuda_job_memory(device) + LM_CUDA_JOB_BYTES);
}

/* A full table starts again. The stream orders the new uploads after the calls that read the old arrays. */
static void **array_on_device(lm_device *device, void *const *pointers, int32_t count) {
    struct lm_cuda_pointer_arrays *arrays = lm_cuda_of(device)->pointer_arrays;
    int64_t bytes = count * (int64_t)sizeof *pointers;
    uint64_t hash = 0;
    for (int i = 0; i < count; i++)
        hash = lm_random_mix(hash + (uintptr_t)pointers[i]);
    uint64_t at = hash % BUCKETS;
    for (; arrays->buckets[at].count > 0; at = (at + 1) % BUCKETS)
        if (arrays->buckets[at].count == count &&
            memcmp(arrays->copy + arrays->buckets[at].first, pointers, bytes) == 0)
            return device_pointers(device) + arrays->buckets[at].first;
    if (arrays->used + count > POINTERS || arrays->entries == BUCKETS / 2) {
        memset(arrays->buckets, 0, sizeof arrays->buckets);
        arrays->used = arrays->entries = 0;
        at = hash % BUCKETS;
    }
    void **array = device_pointers(device) + arrays->used;
    device->upload(device, (lm_tensor){array, LM_U8, 1, bytes, bytes}, pointers);
    memcpy(arrays->copy + arrays->used, pointers, bytes);
    arrays->buckets[at].first = arrays->used;
    arrays->buckets[at].count = count;
    arrays->used += count;
    arrays->entries++;
    return array;
}

/* A single row's stride is that of whatever it was cut from. */
static int64_t leading_dimension(lm_tensor t) {
    return t.rows == 1 ? lm_aligned(t.cols) : t.stride;
}

static bool suits_a_batch(lm_tensor t) {
    int64_t leading = leading_dimension(t);
    return ((uintptr_t)t.data | (uintptr_t)(leading * lm_dtype_bytes(t.dtype))) % ALIGNMENT == 0 &&
           leading <= INT32_MAX && t.rows <= INT32_MAX && t.rows * t.cols > 0;
}

static bool can_be_batched(const lm_matmul_job *job) {
    return suits_a_batch(job->c) && suits_a_batch(job->a) && suits_a_batch(job->b);
}

static bool same_layout(lm_tensor x, lm_tensor y) {
    return x.dtype == y.dtype && x.rows == y.rows && x.cols == y.cols && leading_dimension(x) == leading_dimension(y);
}

static bool same_problem(const lm_matmul_job *x, const lm_matmul_job *y) {
    lm_product p = x->product, q = y->product;
    return same_layout(x->c, y->c) && same_layout(x->a, y->a) && same_layout(x->b, y->b) &&
           p.transpose_a == q.transpose_a && p.transpose_b == q.transpose_b && p.alpha == q.alpha && p.beta == q.beta;
}

/* A LoRA factor's gradient is a small matrix that sums over all tokens. A batch of those would leave most of the GPU
 * idle, whereas a single matmul can use split-K, and is long enough to hide its launch. */
static bool needs_split_sums(const lm_device *device, const lm_matmul_job *job, int count) {
    int64_t tiles = count * lm_ceil_div(job->c.rows, TILE) * lm_ceil_div(job->c.cols, TILE);
    int64_t depth = job->product.transpose_a ? job->a.rows : job->a.cols;
    return depth >= LONG_SUM && tiles < lm_cuda_of(device)->multiprocessors;
}

static void run_batch(lm_device *device, const lm_matmul_job *const *batch, int count) {
    static const cudaDataType types[] = {[LM_F32] = CUDA_R_32F, [LM_BF16] = CUDA_R_16BF, [LM_F16] = CUDA_R_16F};
    lm_tensor c = batch[0]->c, a = batch[0]->a, b = batch[0]->b;
    lm_product product = batch[0]->product;
    if (count == 1 || needs_split_sums(device, batch[0], count)) {
        for (int i = 0; i < count; i++)
            device->matmul(device, batch[i]->c, batch[i]->a, batch[i]->b, product);
        return;
    }
    void *pointers[OPERANDS * MOST_JOBS];
    for (int i = 0; i < count; i++) {
        pointers[i] = batch[i]->b.data;
        pointers[count + i] = batch[i]->a.data;
        pointers[2 * count + i] = batch[i]->c.data;
    }
    void **first = array_on_device(device, pointers, OPERANDS * count), **second = first + count;
    if (device->failure) return;
    bool tf32 = lm_cuda_of(device)->options.tf32 && a.dtype == LM_F32;
    cublasStatus_t status = cublasGemmBatchedEx(
        lm_cuda_blas(device), product.transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N,
        product.transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N, (int)c.cols, (int)c.rows,
        (int)(product.transpose_a ? a.rows : a.cols), &product.alpha, (const void *const *)first, types[b.dtype],
        (int)leading_dimension(b), (const void *const *)second, types[a.dtype], (int)leading_dimension(a),
        &product.beta, second + count, types[c.dtype], (int)leading_dimension(c), count,
        tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
    if (status != CUBLAS_STATUS_SUCCESS)
        lm_cuda_fail(device,
                     "cuBLAS, in %d matmuls with results of %" PRId64 " x %" PRId64
                     ": %s; check this GPU with lm-train --self_test",
                     count, c.rows, c.cols, cublasGetStatusString(status));
}

/* Each job that has not run yet starts a batch, which takes all later ones of its kind. */
static void run_jobs(lm_device *device, const lm_matmul_job *jobs, int count) {
    bool has_run[MOST_JOBS] = {false};
    const lm_matmul_job *batch[MOST_JOBS];
    for (int first = 0; first < count && !device->failure; first++) {
        if (has_run[first]) continue;
        int size = 0;
        batch[size++] = &jobs[first];
        for (int i = can_be_batched(&jobs[first]) ? first + 1 : count; i < count; i++)
            if (same_problem(&jobs[first], &jobs[i]) && can_be_batched(&jobs[i])) {
                batch[size++] = &jobs[i];
                has_run[i] = true;
            }
        run_batch(device, batch, size);
    }
}

static void batched_matmul(lm_device *device, const lm_matmul_job *jobs, int64_t count) {
    for (int64_t done = 0; done < count; done += MOST_JOBS)
        run_jobs(device, jobs + done, (int)lm_min(MOST_JOBS, count - done));
}

/* By default, cuBLAS may reduce a split-K matmul in the result's 16-bit type. */
void lm_cuda_open_batched_matmul(lm_device *device) {
    lm_cuda *cuda = lm_cuda_of(device);
    device->batched_matmul = batched_matmul;
    cuda->pointer_arrays = lm_cuda_new_state(device, sizeof *cuda->pointer_arrays);
    if (device->failure) return;
    cublasStatus_t status = cublasSetMathMode(lm_cuda_blas(device), CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION);
    if (status != CUBLAS_STATUS_SUCCESS)
        lm_cuda_fail(device, "starting cuBLAS: %s; check this GPU with nvidia-smi", cublasGetStatusString(status));
}

void lm_cuda_close_batched_matmul(lm_device *device) {
    free(lm_cuda_of(device)->pointer_arrays);
}
