/* This stands in for cuBLAS's batched GEMM, and for its fp64 GEMM and triangular solve.
 *
 * It refuses a call without a workspace, an output that overlaps another operand, and a batch whose matrices are
 * misaligned or whose results overlap.
 *
 * The back end assumes that, with its own workspace, one release and GPU give the same bits, and that
 * cublasSetStream forgets the workspace (the manual's "Results Reproducibility"). It also assumes that
 * cublasGemmBatchedEx takes 16-bit operands with an fp32 result for matrices aligned to 16 bytes, which is
 * unconfirmed, and which the self-test's batched matmul cases try. */
#include <cblas.h>
#include <cublasLt.h>
#include <cublas_v2.h>

#include <algorithm>
#include <set>

#include "tests/emulator/libraries/dense.h"
#include "tests/emulator/libraries/gemm.h"
#include "tests/emulator/machine/context.h"
#include "tests/emulator/machine/memory.h"
#include "tests/emulator/machine/report.h"
#include "tests/emulator/machine/settings.h"
#include "tests/emulator/machine/streams.h"

using namespace emulator;

constexpr char LIBRARY[] = "cuBLAS";
constexpr size_t WORKSPACE_ALIGNMENT = 256;

static cublasStatus_t status_of(dense_status status) {
    constexpr cublasStatus_t CODES[] = {CUBLAS_STATUS_SUCCESS, CUBLAS_STATUS_NOT_INITIALIZED,
                                        CUBLAS_STATUS_INVALID_VALUE, CUBLAS_STATUS_EXECUTION_FAILED};
    return CODES[(int)status];
}

const char *cublasGetStatusString(cublasStatus_t status) {
    return cublasLtGetStatusString(status);
}

cublasStatus_t cublasCreate(cublasHandle_t *handle) {
    return status_of(create_dense_handle(LIBRARY, reinterpret_cast<dense_handle **>(handle)));
}

/* These handles never add the parts of a split sum in the result's type. */
static std::set<cublasHandle_t> &fp32_reducers() {
    return lasting<std::set<cublasHandle_t>>();
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
    if (mode != CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION) fail("cuBLAS: math mode %d is not emulated", mode);
    return status_of(with_dense_handle(LIBRARY, __func__, handle, [&](dense_handle &) {
        fp32_reducers().insert(handle);
        return dense_status::success;
    }));
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
    fp32_reducers().erase(handle);
    return status_of(destroy_dense_handle(LIBRARY, handle));
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t streamId) {
    return status_of(set_dense_stream(LIBRARY, __func__, handle, streamId));
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void *workspace, size_t workspaceSizeInBytes) {
    const char *call = __func__;
    return status_of(with_dense_handle(LIBRARY, call, handle, [&](dense_handle &own) {
        if ((uintptr_t)workspace % WORKSPACE_ALIGNMENT)
            return invalid_argument(call, "the workspace is not aligned to 256 bytes");
        own.workspace = workspace;
        own.workspace_bytes = workspaceSizeInBytes;
        return dense_status::success;
    }));
}

static dense_operand workspace_of(const dense_handle &own, const char *call) {
    if (!own.workspace) fail("%s: without a workspace, set after the stream, cuBLAS may allocate", call);
    auto bytes = (int64_t)own.workspace_bytes;
    return {"the workspace", dense_operand::scratch, own.workspace, bytes, 1, std::max<int64_t>(1, bytes), 1};
}

/* The pointer mode is the default. */
static double host_scalar(const char *call, const double *value) {
    if (space_of(value) == space::device) fail("%s: alpha or beta is a device pointer", call);
    return *value;
}

static CBLAS_TRANSPOSE transposition(cublasOperation_t operation) {
    return operation == CUBLAS_OP_N ? CblasNoTrans : CblasTrans;
}

static dense_operand factor(const char *name, const double *data, int rows, int cols, int leading,
                            cublasOperation_t operation) {
    if (operation != CUBLAS_OP_N) std::swap(rows, cols);
    return {name, dense_operand::read, data, rows, cols, leading};
}

cublasStatus_t cublasDgemm(cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb, int m, int n,
                           int k, const double *alpha, const double *A, int lda, const double *B, int ldb,
                           const double *beta, double *C, int ldc) {
    const char *call = __func__;
    return status_of(with_dense_handle(LIBRARY, call, handle, [&](dense_handle &own) {
        if (!alpha || !beta) return invalid_argument(call, "alpha or beta is null");
        double scale = host_scalar(call, alpha), kept = host_scalar(call, beta);
        return enqueue_dense(own, call,
                             {factor("A", A, m, k, lda, transa),
                              factor("B", B, k, n, ldb, transb),
                              {"C", dense_operand::written, C, m, n, ldc},
                              workspace_of(own, call)},
                             [=] {
                                 cblas_dgemm(CblasColMajor, transposition(transa), transposition(transb), m, n, k,
                                             scale, A, lda, B, ldb, kept, C, ldc);
                             });
    }));
}

cublasStatus_t cublasDtrsm(cublasHandle_t handle, cublasSideMode_t side, cublasFillMode_t uplo, cublasOperation_t trans,
                           cublasDiagType_t diag, int m, int n, const double *alpha, const double *A, int lda,
                           double *B, int ldb) {
    const char *call = __func__;
    if (side != CUBLAS_SIDE_LEFT || uplo != CUBLAS_FILL_MODE_UPPER || diag != CUBLAS_DIAG_NON_UNIT)
        fail("%s: only an upper triangle on the left, with its diagonal, is emulated", call);
    return status_of(with_dense_handle(LIBRARY, call, handle, [&](dense_handle &own) {
        if (!alpha) return invalid_argument(call, "alpha is null");
        double scale = host_scalar(call, alpha);
        return enqueue_dense(
            own, call,
            {factor("A", A, m, m, lda, trans), {"B", dense_operand::written, B, m, n, ldb}, workspace_of(own, call)},
            [=] {
                cblas_dtrsm(CblasColMajor, CblasLeft, CblasUpper, transposition(trans), CblasNonUnit, m, n, scale, A,
                            lda, B, ldb);
            });
    }));
}

/* The arrays of addresses are read when the work runs. The library cannot check them, so a wrong one is a fault. */
static task batched_task(gemm p, const void *const *a, const void *const *b, void *const *c, int count,
                         const dense_operand &workspace) {
    return [=](footprint &touched) mutable {
        for (const void *const *array : {a, b, const_cast<const void *const *>(c)})
            touched.read.add(array, count * sizeof *array);
        std::vector<gemm> gemms;
        for (int i = 0; i < count; i++) {
            p.a.data = a[i], p.b.data = b[i], p.c.data = p.d.data = c[i];
            for (const stored_matrix &m : {p.a, p.b, p.d}) {
                require_device_memory("cuBLAS: a matrix of a batch", m.data, m.layout.span_bytes());
                if ((uintptr_t)m.data % 16) fail("cuBLAS: a matrix of a batch is not aligned to 16 bytes");
            }
            byte_ranges result;
            p.d.add_to(result);
            if (result.common_byte(touched.written)) fail("cuBLAS: two results of a batch overlap");
            p.a.add_to(touched.read);
            p.b.add_to(touched.read);
            p.d.add_to(touched.written);
            gemms.push_back(p);
        }
        touched.written.add(workspace.data, workspace.rows);
        if (touched.written.common_byte(touched.read)) fail("cuBLAS: a result or the workspace overlaps an input");
        for (const gemm &one : gemms)
            compute(one);
        fill(const_cast<void *>(workspace.data), 0xff, workspace.rows);
        return true;
    };
}

static matrix_layout layout_of(cudaDataType type, int rows, int cols, int leading, cublasOperation_t operation) {
    if (operation != CUBLAS_OP_N) std::swap(rows, cols);
    return {type, rows, cols, leading};
}

cublasStatus_t cublasGemmBatchedEx(cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb, int m,
                                   int n, int k, const void *alpha, const void *const Aarray[], cudaDataType Atype,
                                   int lda, const void *const Barray[], cudaDataType Btype, int ldb, const void *beta,
                                   void *const Carray[], cudaDataType Ctype, int ldc, int batchCount,
                                   cublasComputeType_t computeType, cublasGemmAlgo_t algo) {
    const char *call = __func__;
    bool tf32 = computeType == CUBLAS_COMPUTE_32F_FAST_TF32;
    if ((!tf32 && computeType != CUBLAS_COMPUTE_32F) || algo != CUBLAS_GEMM_DEFAULT)
        fail("%s: only fp32 sums with the default algorithm are emulated", call);
    bool is_narrow = !tf32 && (Atype == CUDA_R_16F || Atype == CUDA_R_16BF);
    if ((Atype != CUDA_R_32F && !is_narrow) || Btype != Atype || (Ctype != Atype && Ctype != CUDA_R_32F))
        return refuse(CUBLAS_STATUS_NOT_SUPPORTED,
                      format("%s: no matmul has types %d, %d, %d", call, Atype, Btype, Ctype));
    return status_of(with_dense_handle(LIBRARY, call, handle, [&](dense_handle &own) {
        if (context_status(call) || stream_status(call, own.stream)) return dense_status::execution_failed;
        stored_matrix c = {layout_of(Ctype, m, n, ldc, CUBLAS_OP_N), nullptr};
        gemm p = {{layout_of(Atype, m, k, lda, transa), nullptr},
                  {layout_of(Btype, k, n, ldb, transb), nullptr},
                  c,
                  c,
                  transa != CUBLAS_OP_N,
                  transb != CUBLAS_OP_N};
        for (const matrix_layout &layout : {p.a.layout, p.b.layout, c.layout})
            if (layout.rows < 1 || layout.cols < 1 || layout.ld < layout.rows || batchCount < 1)
                return invalid_argument(call, "a size or a leading dimension is too small");
        if (!alpha || !beta) return invalid_argument(call, "alpha or beta is null");
        for (const void *const *array : {Aarray, Barray, const_cast<const void *const *>(Carray)})
            require_device_memory("cuBLAS: an array of addresses", array, batchCount * sizeof *array);
        p.alpha = *static_cast<const float *>(alpha);
        p.beta = *static_cast<const float *>(beta);
        p.tf32 = tf32;
        p.algorithm = chosen().varied_sums ? batchCount : 0;
        p.rounds_partial_sums = !fp32_reducers().count(handle);
        trace("matmul", R"("stream": %d, "m": %d, "n": %d, "k": %d, "leading": [%d, %d, %d], "tf32": %s, "batch": %d)",
              number_of(own.stream), m, n, k, lda, ldb, ldc, tf32 ? "true" : "false", batchCount);
        enqueue(own.stream, call, batched_task(p, Aarray, Barray, Carray, batchCount, workspace_of(own, call)));
        return dense_status::success;
    }));
}
