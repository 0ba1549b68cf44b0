/* This stands in for cuSOLVER's symmetric eigendecomposition and Householder QR, in fp64.
 *
 * LAPACK computes in its place, and every other eigenvector gets the opposite sign. It asks for more workspace for
 * the narrowest matrices than for some wider ones, and overwrites all of it. NaN in its input is a fault.
 *
 * The back end assumes that syevd gives rising eigenvalues, and that it and geqrf have a deterministic mode, as the
 * manual says. Three further assumptions are unconfirmed: a query for a workspace's length reads no operand, the
 * bounds of --plan on those lengths hold, and syevd does not itself wait for the GPU. */
#include <cusolverDn.h>
#include <lapacke.h>

#include <algorithm>
#include <climits>
#include <cmath>

#include "tests/emulator/libraries/dense.h"
#include "tests/emulator/machine/context.h"
#include "tests/emulator/machine/memory.h"
#include "tests/emulator/machine/report.h"
#include "tests/emulator/machine/settings.h"
#include "tests/emulator/machine/streams.h"

using namespace emulator;

constexpr char LIBRARY[] = "cuSOLVER";

static cusolverStatus_t status_of(dense_status status) {
    constexpr cusolverStatus_t CODES[] = {CUSOLVER_STATUS_SUCCESS, CUSOLVER_STATUS_NOT_INITIALIZED,
                                          CUSOLVER_STATUS_INVALID_VALUE, CUSOLVER_STATUS_EXECUTION_FAILED};
    return CODES[(int)status];
}

cusolverStatus_t cusolverDnCreate(cusolverDnHandle_t *handle) {
    return status_of(create_dense_handle(LIBRARY, reinterpret_cast<dense_handle **>(handle)));
}

cusolverStatus_t cusolverDnDestroy(cusolverDnHandle_t handle) {
    return status_of(destroy_dense_handle(LIBRARY, handle));
}

cusolverStatus_t cusolverDnSetStream(cusolverDnHandle_t handle, cudaStream_t streamId) {
    return status_of(set_dense_stream(LIBRARY, __func__, handle, streamId));
}

#if CUDART_VERSION >= 12020
cusolverStatus_t cusolverDnSetDeterministicMode(cusolverDnHandle_t handle, cusolverDeterministicMode_t mode) {
    if (mode != CUSOLVER_DETERMINISTIC_RESULTS) fail("%s: only deterministic results are emulated", __func__);
    return status_of(
        with_dense_handle(LIBRARY, __func__, handle, [](dense_handle &) { return dense_status::success; }));
}
#endif

namespace {

/* A call and its query for a length have this request in common. */
struct request {
    const char *call;
    cusolverDnHandle_t handle;
    int rows, cols, leading;
    int copies;          /* The routine's workspace holds this many copies of the matrix. */
    const char *refusal; /* This is null, or says what is wrong with the other arguments. */

    /* Nothing says that a smaller matrix needs less, so the smallest need much. */
    int64_t work_length() const {
        return (int64_t)copies * rows * cols + (cols <= 4 ? 1 << 16 : 64);
    }

    cusolverStatus_t when_valid(const std::function<dense_status(dense_handle &)> &body) const {
        return status_of(with_dense_handle(LIBRARY, call, handle, [&](dense_handle &own) {
            if (rows < 0 || cols < 0 || leading < std::max(1, rows) || work_length() > INT_MAX)
                return invalid_argument(
                    call, format("A has %d rows, %d columns and leading dimension %d", rows, cols, leading));
            return refusal ? invalid_argument(call, refusal) : body(own);
        }));
    }

    cusolverStatus_t query(int *lwork) const {
        return when_valid([&](dense_handle &) {
            *lwork = (int)work_length();
            return dense_status::success;
        });
    }

    /* `compute` gives LAPACK's info. */
    cusolverStatus_t run(const double *A, dense_operand vector, const double *work, int lwork, int *info,
                         const std::function<int()> &compute) const {
        return when_valid([&](dense_handle &own) {
            if (lwork < work_length())
                return invalid_argument(call,
                                        format("a workspace of %d values, but it needs %ld", lwork, work_length()));
            return enqueue_dense(own, call,
                                 {{"A", dense_operand::written, A, rows, cols, leading},
                                  vector,
                                  {"the workspace", dense_operand::scratch, work, lwork, 1, lwork},
                                  {"info", dense_operand::written, info, 1, 1, 1, sizeof *info}},
                                 [=, name = call] {
                                     /* LAPACKE looks for NaN, on which cuSOLVER's results are not documented. */
                                     *info = compute();
                                     if (*info < 0) fail("%s: an input is not finite", name);
                                 });
        });
    }
};

} // namespace

static dense_operand vector_operand(const char *name, dense_operand::use used, const double *data, int length) {
    return {name, used, data, length, 1, std::max(1, length)};
}

static request eigen_request(const char *call, cusolverDnHandle_t handle, cusolverEigMode_t jobz, cublasFillMode_t uplo,
                             int n, int lda) {
    if (jobz != CUSOLVER_EIG_MODE_VECTOR) fail("%s: eigenvalues alone are not emulated", call);
    bool is_triangle = uplo == CUBLAS_FILL_MODE_LOWER || uplo == CUBLAS_FILL_MODE_UPPER;
    return {call, handle, n, n, lda, 3, is_triangle ? nullptr : "uplo is neither triangle"};
}

static request eigen_range_request(const char *call, cusolverDnHandle_t handle, cusolverEigMode_t jobz,
                                   cusolverEigRange_t range, cublasFillMode_t uplo, int n, int lda, int il, int iu,
                                   const int *meig) {
    if (range != CUSOLVER_EIG_RANGE_I) fail("%s: only eigenvectors by their indices are emulated", call);
    if (!meig || space_of(meig) == space::device) fail("%s: meig is not a host pointer", call);
    request asked = eigen_request(call, handle, jobz, uplo, n, lda);
    if (il < 1 || iu < il || iu > n) asked.refusal = "the indices are not 1 <= il <= iu <= n";
    return asked;
}

/* This keeps `count` eigenpairs from the `first` on, and returns cuSOLVER's info. A vector's sign is not specified, so
 * every other one is negated. What was not asked for becomes NaN, and so does everything if the solver does not
 * converge. */
static int find_eigenpairs(double *A, double *W, cublasFillMode_t uplo, int n, int lda, int first, int count) {
    static int64_t calls = 0;
    int info = LAPACKE_dsyevd(LAPACK_COL_MAJOR, 'V', uplo == CUBLAS_FILL_MODE_LOWER ? 'L' : 'U', n, A, lda, W);
    if (++calls == chosen().failing_eigh && info == 0) info = 1;
    for (int64_t col = 0; col < n; col++) {
        bool kept = col < count && info == 0;
        W[col] = kept ? W[first + col] : NAN;
        for (int row = 0; row < n; row++)
            A[col * lda + row] = kept ? A[(first + col) * lda + row] * (col % 2 ? 1 : -1) : NAN;
    }
    return info;
}

cusolverStatus_t cusolverDnDsyevd_bufferSize(cusolverDnHandle_t handle, cusolverEigMode_t jobz, cublasFillMode_t uplo,
                                             int n, const double * /* A */, int lda, const double * /* W */,
                                             int *lwork) {
    return eigen_request(__func__, handle, jobz, uplo, n, lda).query(lwork);
}

cusolverStatus_t cusolverDnDsyevd(cusolverDnHandle_t handle, cusolverEigMode_t jobz, cublasFillMode_t uplo, int n,
                                  double *A, int lda, double *W, double *work, int lwork, int *info) {
    return eigen_request(__func__, handle, jobz, uplo, n, lda)
        .run(A, vector_operand("W", dense_operand::written, W, n), work, lwork, info,
             [=] { return find_eigenpairs(A, W, uplo, n, lda, 0, n); });
}

cusolverStatus_t cusolverDnDsyevdx_bufferSize(cusolverDnHandle_t handle, cusolverEigMode_t jobz,
                                              cusolverEigRange_t range, cublasFillMode_t uplo, int n,
                                              const double * /* A */, int lda, double /* vl */, double /* vu */, int il,
                                              int iu, int *meig, const double * /* W */, int *lwork) {
    return eigen_range_request(__func__, handle, jobz, range, uplo, n, lda, il, iu, meig).query(lwork);
}

/* The count of eigenvalues that were found goes to the host, so this call waits for its stream. */
cusolverStatus_t cusolverDnDsyevdx(cusolverDnHandle_t handle, cusolverEigMode_t jobz, cusolverEigRange_t range,
                                   cublasFillMode_t uplo, int n, double *A, int lda, double /* vl */, double /* vu */,
                                   int il, int iu, int *meig, double *W, double *work, int lwork, int *info) {
    request asked = eigen_range_request(__func__, handle, jobz, range, uplo, n, lda, il, iu, meig);
    cusolverStatus_t status = asked.run(A, vector_operand("W", dense_operand::written, W, n), work, lwork, info,
                                        [=] { return find_eigenpairs(A, W, uplo, n, lda, il - 1, iu - il + 1); });
    if (status != CUSOLVER_STATUS_SUCCESS) return status;
    *meig = iu - il + 1;
    return asked.when_valid([&](dense_handle &own) {
        cudaError_t error = wait_until(asked.call, end_of(own.stream), number_of(own.stream));
        return error ? dense_status::execution_failed : dense_status::success;
    });
}

static request reflection_request(const char *call, cusolverDnHandle_t handle, int m, int n, int lda) {
    return {call, handle, m, n, lda, 1, nullptr};
}

cusolverStatus_t cusolverDnDgeqrf_bufferSize(cusolverDnHandle_t handle, int m, int n, double * /* A */, int lda,
                                             int *lwork) {
    return reflection_request(__func__, handle, m, n, lda).query(lwork);
}

cusolverStatus_t cusolverDnDgeqrf(cusolverDnHandle_t handle, int m, int n, double *A, int lda, double *TAU,
                                  double *Workspace, int Lwork, int *devInfo) {
    return reflection_request(__func__, handle, m, n, lda)
        .run(A, vector_operand("TAU", dense_operand::written, TAU, std::min(m, n)), Workspace, Lwork, devInfo,
             [=] { return LAPACKE_dgeqrf(LAPACK_COL_MAJOR, m, n, A, lda, TAU); });
}

static request q_request(const char *call, cusolverDnHandle_t handle, int m, int n, int k, int lda) {
    return {call, handle, m, n, lda, 2, 0 <= k && k <= n && n <= m ? nullptr : "the sizes are not 0 <= k <= n <= m"};
}

cusolverStatus_t cusolverDnDorgqr_bufferSize(cusolverDnHandle_t handle, int m, int n, int k, const double * /* A */,
                                             int lda, const double * /* tau */, int *lwork) {
    return q_request(__func__, handle, m, n, k, lda).query(lwork);
}

cusolverStatus_t cusolverDnDorgqr(cusolverDnHandle_t handle, int m, int n, int k, double *A, int lda, const double *tau,
                                  double *work, int lwork, int *info) {
    return q_request(__func__, handle, m, n, k, lda)
        .run(A, vector_operand("tau", dense_operand::read, tau, k), work, lwork, info,
             [=] { return LAPACKE_dorgqr(LAPACK_COL_MAJOR, m, n, k, A, lda, tau); });
}
