#include "kernels/cuda/solver.h"

#include <cublas_v2.h>
#include <cusolverDn.h>
#include <inttypes.h>
#include <stdlib.h>

struct lm_cuda_solver {
    cusolverDnHandle_t solver;
    cublasHandle_t blas;
    lm_solver_failure *failure, *failure_copy; /* in device memory and in pinned memory */
};

static cusolverDnHandle_t solver_of(const lm_device *device) {
    return lm_cuda_of(device)->solver->solver;
}

struct cublasContext *lm_cuda_blas(const lm_device *device) {
    return lm_cuda_of(device)->solver->blas;
}

/* cuSOLVER has no names for its statuses. */
static void check_solver(lm_device *device, cusolverStatus_t status, const char *call) {
    if (status != CUSOLVER_STATUS_SUCCESS)
        lm_cuda_fail(device, "cuSOLVER, in %s: status %d; %s", call, (int)status,
                     status == CUSOLVER_STATUS_ALLOC_FAILED ? "stop other programs on this GPU"
                                                            : "check this GPU with lm-train --self_test");
}

static void check_blas(lm_device *device, cublasStatus_t status, const char *call) {
    if (status != CUBLAS_STATUS_SUCCESS)
        lm_cuda_fail(device, "cuBLAS, in %s: %s; check this GPU with lm-train --self_test", call,
                     cublasGetStatusString(status));
}

/* Neither makes its call once the device has failed. */
#define SOLVER(device, call, ...) ((device)->failure ? (void)0 : check_solver(device, call(__VA_ARGS__), #call))
#define BLAS(device, call, ...) ((device)->failure ? (void)0 : check_blas(device, call(__VA_ARGS__), #call))

/* A query for a length reads no operand, so any device pointer stands for them. */
static double *any_pointer(const lm_device *device) {
    return lm_cuda_of(device)->scratch;
}

int64_t lm_solver_eigen_work(lm_device *device, int side) {
    int length = 0;
    SOLVER(device, cusolverDnDsyevd_bufferSize, solver_of(device), CUSOLVER_EIG_MODE_VECTOR, CUBLAS_FILL_MODE_LOWER,
           side, any_pointer(device), side, any_pointer(device), &length);
    return length;
}

int64_t lm_solver_qr_work(lm_device *device, int length, int count) {
    int reflecting = 0, forming = 0;
    SOLVER(device, cusolverDnDgeqrf_bufferSize, solver_of(device), length, count, any_pointer(device), length,
           &reflecting);
    SOLVER(device, cusolverDnDorgqr_bufferSize, solver_of(device), length, count, count, any_pointer(device), length,
           any_pointer(device), &forming);
    return lm_max(reflecting, forming);
}

/* The workspace was sized for the largest matrix, and cuSOLVER does not promise that a smaller one needs less. */
static double *work_pointer(lm_device *device, lm_solver_workspace w, int64_t length) {
    if (length <= w.length) return w.work;
    if (length > LM_CUDA_SCRATCH_BYTES / (int64_t)sizeof(double))
        lm_cuda_fail(device,
                     "cuSOLVER asks for %" PRId64 " values of workspace where %" PRId64
                     " were planned; build with another release of CUDA, and report this line",
                     length, w.length);
    return lm_cuda_of(device)->scratch;
}

/* syevdx could leave out the vectors that an SVD does not need, but it returns their count to the host, which may take
 * a wait. The batched routines have no deterministic mode. */
void lm_solver_eigh(lm_device *device, double *a, double *values, int side, lm_solver_workspace w) {
    int work_length = (int)lm_solver_eigen_work(device, side);
    double *work = work_pointer(device, w, work_length);
    SOLVER(device, cusolverDnDsyevd, solver_of(device), CUSOLVER_EIG_MODE_VECTOR, CUBLAS_FILL_MODE_LOWER, side, a, side,
           values, work, work_length, w.info);
}

lm_solver_failure *lm_solver_failure_on_device(const lm_device *device) {
    return lm_cuda_of(device)->solver->failure;
}

void lm_solver_queue_failure_copy(lm_device *device) {
    const lm_cuda *cuda = lm_cuda_of(device);
    if (device->failure) return;
    lm_cuda_check(device,
                  cudaMemcpyAsync(cuda->solver->failure_copy, cuda->solver->failure, sizeof(lm_solver_failure),
                                  cudaMemcpyDeviceToHost, cuda->stream),
                  "copying cuSOLVER's status from the GPU");
}

void lm_solver_check_failure_copy(lm_device *device) {
    const struct lm_cuda_solver *state = lm_cuda_of(device)->solver;
    if (device->failure || !state || state->failure_copy->info == 0) return;
    lm_solver_failure failure = *state->failure_copy;
    lm_cuda_fail(device,
                 "cuSOLVER did not converge on the eigenvectors of a %d x %d matrix (info %d); check this GPU with "
                 "lm-train --self_test",
                 failure.side, failure.side, failure.info);
}

/* For these two, `info` only repeats what the status says. */
void lm_solver_geqrf(lm_device *device, double *a, double *tau, int length, int count, lm_solver_workspace w) {
    int work_length = (int)lm_solver_qr_work(device, length, count);
    double *work = work_pointer(device, w, work_length);
    SOLVER(device, cusolverDnDgeqrf, solver_of(device), length, count, a, length, tau, work, work_length, w.info);
}

void lm_solver_orgqr(lm_device *device, double *a, const double *tau, int length, int count, lm_solver_workspace w) {
    int work_length = (int)lm_solver_qr_work(device, length, count);
    double *work = work_pointer(device, w, work_length);
    SOLVER(device, cusolverDnDorgqr, solver_of(device), length, count, count, a, length, tau, work, work_length,
           w.info);
}

void lm_solver_gemm(lm_device *device, double *c, int leading, int rows, int cols, int depth, lm_solver_operand a,
                    lm_solver_operand b, double alpha, double beta) {
    BLAS(device, cublasDgemm, lm_cuda_blas(device), a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N,
         b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N, rows, cols, depth, &alpha, a.data, a.leading, b.data, b.leading,
         &beta, c, leading);
}

void lm_solver_trsm(lm_device *device, double *b, const double *r, int leading, int side) {
    const double one = 1;
    BLAS(device, cublasDtrsm, lm_cuda_blas(device), CUBLAS_SIDE_LEFT, CUBLAS_FILL_MODE_UPPER, CUBLAS_OP_N,
         CUBLAS_DIAG_NON_UNIT, side, side, &one, r, leading, b, side);
}

/* Like the handles, these few bytes are outside the plan, and are taken before the free memory is measured. */
static void allocate_failure_records(lm_device *device, struct lm_cuda_solver *state) {
    const size_t bytes = sizeof(lm_solver_failure);
    if (!lm_cuda_check(device, cudaMalloc((void **)&state->failure, bytes), "allocating cuSOLVER's status") ||
        !lm_cuda_check(device, cudaMallocHost((void **)&state->failure_copy, bytes), "pinning host memory"))
        return;
    *state->failure_copy = (lm_solver_failure){0};
    lm_cuda_check(device, cudaMemsetAsync(state->failure, 0, bytes, lm_cuda_of(device)->stream), "zeroing new memory");
}

void lm_cuda_open_solver(lm_device *device) {
    lm_cuda *cuda = lm_cuda_of(device);
    struct lm_cuda_solver *handles = cuda->solver = lm_cuda_new_state(device, sizeof *handles);
    if (!handles) return;
    allocate_failure_records(device, handles);
    SOLVER(device, cusolverDnCreate, &handles->solver);
    SOLVER(device, cusolverDnSetStream, handles->solver, cuda->stream);
#if CUDART_VERSION >= 12020
    SOLVER(device, cusolverDnSetDeterministicMode, handles->solver, CUSOLVER_DETERMINISTIC_RESULTS);
#endif
    BLAS(device, cublasCreate, &handles->blas);
    BLAS(device, cublasSetStream, handles->blas, cuda->stream); /* This resets the workspace, so it comes first. */
    BLAS(device, cublasSetWorkspace, handles->blas, cuda->scratch, LM_CUDA_SCRATCH_BYTES);
}

void lm_cuda_close_solver(lm_device *device) {
    struct lm_cuda_solver *handles = lm_cuda_of(device)->solver;
    if (!handles) return;
    if (handles->blas) cublasDestroy(handles->blas);
    if (handles->solver) cusolverDnDestroy(handles->solver);
    if (handles->failure) cudaFree(handles->failure);
    if (handles->failure_copy) cudaFreeHost(handles->failure_copy);
    lm_cuda_of(device)->solver = NULL;
    free(handles);
}
