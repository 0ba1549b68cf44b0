/* Matmuls go through cuBLASLt's GEMM, which is column-major. A row-major matrix is its own transpose there, so c = a b
 * is asked for as c^T = b^T a^T.
 *
 * The algorithm is the heuristic's first choice, a function of the problem and the GPU alone. Autotuning would make a
 * resumed run's bits depend on the clock. */
#include "kernels/cuda/internal.h"

#include <cublasLt.h>
#include <inttypes.h>
#include <stdlib.h>

#include "kernels/random.h"

enum { CACHED_PROBLEMS = 4096, MOST_PROBES = 16, USEFUL_ALIGNMENT = 256, WIDEST_ACCESS = 16 };
enum { FIRST, SECOND, RESULT, OPERANDS };

/* A problem is all that the choice of algorithm depends on. It has no padding, so it compares as bytes. */
typedef struct {
    struct {
        int64_t dtype, rows, cols, stride, alignment, transposed;
    } operands[OPERANDS];
} problem;

typedef struct {
    cublasLtMatmulDescOpaque_t operation;
    cublasLtMatrixLayoutOpaque_t layouts[OPERANDS];
} descriptors;

typedef struct {
    problem key;
    cublasLtMatmulAlgo_t algorithm;
} cache_entry;

struct lm_cuda_matmul_state {
    cublasLtHandle_t handle;
    cache_entry cache[CACHED_PROBLEMS];
};

static bool check(lm_device *device, cublasStatus_t status, const problem *p) {
    if (status != CUBLAS_STATUS_SUCCESS)
        lm_cuda_fail(device,
                     "cuBLASLt, in a matmul of %" PRId64 " x %" PRId64 " and %" PRId64 " x %" PRId64
                     ": %s; check this GPU with lm-train --self_test",
                     p->operands[SECOND].rows, p->operands[SECOND].cols, p->operands[FIRST].rows,
                     p->operands[FIRST].cols, cublasLtGetStatusString(status));
    return !device->failure;
}

static void set_operand(problem *p, int which, lm_tensor t, bool transposed) {
    /* A single row's stride is that of whatever it was cut from, which may be past the library's 32 bits. */
    if (t.rows == 1) t.stride = lm_aligned(t.cols);
    /* An algorithm needs every row to have its alignment, and not only the first. */
    uintptr_t bits = (uintptr_t)t.data | (t.stride * lm_dtype_bytes(t.dtype)) % WIDEST_ACCESS | USEFUL_ALIGNMENT;
    p->operands[which].dtype = t.dtype;
    p->operands[which].rows = t.rows;
    p->operands[which].cols = t.cols;
    p->operands[which].stride = t.stride;
    p->operands[which].alignment = (int64_t)(bits & -bits);
    p->operands[which].transposed = transposed;
}

static bool describe(lm_device *device, descriptors *d, const problem *p) {
    static const cudaDataType types[] = {[LM_F32] = CUDA_R_32F, [LM_BF16] = CUDA_R_16BF, [LM_F16] = CUDA_R_16F};
    static const cublasLtMatmulDescAttributes_t transpositions[] = {CUBLASLT_MATMUL_DESC_TRANSA,
                                                                    CUBLASLT_MATMUL_DESC_TRANSB};
    bool tf32 = lm_cuda_of(device)->options.tf32 && p->operands[FIRST].dtype == LM_F32;
    check(device,
          cublasLtMatmulDescInit(&d->operation, tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUDA_R_32F),
          p);
    for (int i = 0; i < OPERANDS && !device->failure; i++) {
        int32_t operation = p->operands[i].transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
        if (i != RESULT)
            check(device,
                  cublasLtMatmulDescSetAttribute(&d->operation, transpositions[i], &operation, sizeof operation), p);
        check(device,
              cublasLtMatrixLayoutInit(&d->layouts[i], types[p->operands[i].dtype], p->operands[i].cols,
                                       p->operands[i].rows, p->operands[i].stride),
              p);
    }
    return !device->failure;
}

static bool ask_heuristic(lm_device *device, cublasLtMatmulAlgo_t *algorithm, descriptors *d, const problem *p) {
    const uint64_t workspace = LM_CUDA_SCRATCH_BYTES;
    const struct {
        cublasLtMatmulPreferenceAttributes_t name;
        uint32_t value;
    } preferences[] = {
        /* A split-K matmul is reduced in fp32, by a second pass. */
        {CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, (uint32_t)p->operands[FIRST].alignment},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, (uint32_t)p->operands[SECOND].alignment},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, (uint32_t)p->operands[RESULT].alignment},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, (uint32_t)p->operands[RESULT].alignment},
    };
    cublasLtMatmulPreferenceOpaque_t preference;
    cublasLtMatmulHeuristicResult_t best;
    int found = 0;
    cublasStatus_t status = cublasLtMatmulPreferenceInit(&preference);
    if (!status)
        status = cublasLtMatmulPreferenceSetAttribute(&preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &workspace,
                                                      sizeof workspace);
    for (size_t i = 0; i < sizeof preferences / sizeof *preferences && !status; i++)
        status = cublasLtMatmulPreferenceSetAttribute(&preference, preferences[i].name, &preferences[i].value,
                                                      sizeof(uint32_t));
    if (!status)
        status = cublasLtMatmulAlgoGetHeuristic(lm_cuda_of(device)->matmul->handle, &d->operation, &d->layouts[FIRST],
                                                &d->layouts[SECOND], &d->layouts[RESULT], &d->layouts[RESULT],
                                                &preference, 1, &best, &found);
    if (!status) status = found > 0 ? best.state : CUBLAS_STATUS_NOT_SUPPORTED;
    if (!status) *algorithm = best.algo;
    return check(device, status, p);
}

/* This returns the problem's own entry if it is cached, or else a free entry, or else one to evict. */
static cache_entry *cache_entry_for(struct lm_cuda_matmul_state *matmul, const problem *p) {
    uint64_t words[sizeof *p / sizeof(uint64_t)], hash = 0;
    memcpy(words, p, sizeof words);
    for (size_t i = 0; i < sizeof words / sizeof *words; i++)
        hash = lm_random_mix(hash + words[i]);
    for (uint64_t tried = 0; tried < MOST_PROBES; tried++) {
        cache_entry *entry = &matmul->cache[(hash + tried) % CACHED_PROBLEMS];
        if (entry->key.operands[RESULT].rows == 0 || memcmp(&entry->key, p, sizeof *p) == 0) return entry;
    }
    return &matmul->cache[hash % CACHED_PROBLEMS];
}

static void matmul(lm_device *device, lm_tensor c, lm_tensor a, lm_tensor b, lm_product product) {
    lm_cuda *cuda = lm_cuda_of(device);
    if (device->failure || c.rows == 0 || c.cols == 0) return;
    problem p;
    descriptors d;
    set_operand(&p, FIRST, b, product.transpose_b);
    set_operand(&p, SECOND, a, product.transpose_a);
    set_operand(&p, RESULT, c, false);
    if (!describe(device, &d, &p)) return;
    cache_entry *known = cache_entry_for(cuda->matmul, &p);
    if (memcmp(&known->key, &p, sizeof p) != 0 && !ask_heuristic(device, &known->algorithm, &d, &p)) return;
    known->key = p;
    check(device,
          cublasLtMatmul(cuda->matmul->handle, &d.operation, &product.alpha, b.data, &d.layouts[FIRST], a.data,
                         &d.layouts[SECOND], &product.beta, c.data, &d.layouts[RESULT], c.data, &d.layouts[RESULT],
                         &known->algorithm, cuda->scratch, LM_CUDA_SCRATCH_BYTES, cuda->stream),
          &p);
}

void lm_cuda_open_matmul(lm_device *device) {
    lm_cuda *cuda = lm_cuda_of(device);
    device->matmul = matmul;
    cuda->matmul = lm_cuda_new_state(device, sizeof *cuda->matmul);
    cublasStatus_t status = cuda->matmul ? cublasLtCreate(&cuda->matmul->handle) : CUBLAS_STATUS_SUCCESS;
    if (status != CUBLAS_STATUS_SUCCESS)
        lm_cuda_fail(device, "starting cuBLASLt: %s; stop other programs on this GPU", cublasLtGetStatusString(status));
}

void lm_cuda_close_matmul(lm_device *device) {
    struct lm_cuda_matmul_state *matmul = lm_cuda_of(device)->matmul;
    if (matmul && matmul->handle) cublasLtDestroy(matmul->handle);
    free(matmul);
}
