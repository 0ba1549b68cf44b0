/* cuBLAS: the fp64 product and triangular solve. */
#include <cblas.h>
#include <cublasLt.h>
#include <cublas_v2.h>

#include <algorithm>

#include "tests/emulator/libraries/dense.h"
#include "tests/emulator/machine/memory.h"
#include "tests/emulator/machine/report.h"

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

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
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
