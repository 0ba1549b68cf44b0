/* These cases cover cuSOLVER and cuBLAS. */
#include <cublas_v2.h>
#include <cusolverDn.h>

#include "tests/emulator/cases/cases.h"

static void succeed(cusolverStatus_t status) {
    expect(status == CUSOLVER_STATUS_SUCCESS, ("cuSOLVER's status " + std::to_string(status)).c_str());
}

static void succeed(cublasStatus_t status) {
    expect(status == CUBLAS_STATUS_SUCCESS, cublasGetStatusString(status));
}

static void expect_near(double got, double wanted) {
    expect(fabs(got - wanted) < 1e-14);
}

/* The input is the lower triangle of [2 1; 1 2], whose lowest eigenvalue is 1, with the vector (1, -1). */
static void check_eigenvector(const stream &s, cusolverDnHandle_t handle) {
    device_array<double> a(s, {2, has_fault("not_a_number") ? NAN : 1, NAN, 2}), values(2 - has_fault("short_values"));
    device_array<int> info(2);
    int found = 0, length = 0, on_host = 0, last = has_fault("indices") ? 3 : 1;
    succeed(cusolverDnDsyevdx_bufferSize(handle, CUSOLVER_EIG_MODE_VECTOR, CUSOLVER_EIG_RANGE_I, CUBLAS_FILL_MODE_LOWER,
                                         2, a.data, 2, 0, 0, 1, last, &found, values.data, &length));
    device_array<double> work(length - has_fault("work_overrun"));
    succeed(cusolverDnDsyevdx(handle, CUSOLVER_EIG_MODE_VECTOR, CUSOLVER_EIG_RANGE_I, CUBLAS_FILL_MODE_LOWER, 2, a.data,
                              2 - has_fault("leading_dimension"), 0, 0, 1, last,
                              has_fault("device_count") ? info.data + 1 : &found,
                              has_fault("overlap") ? work.data : values.data, work.data,
                              length - has_fault("short_work"), has_fault("host_info") ? &on_host : info.data));
    std::vector<double> vectors = a.read(s);
    expect(found == 1 && info.read(s)[0] == 0 && std::isnan(work.read(s).back()));
    expect_near(values.read(s)[0], 1);
    expect_near(vectors[0] * vectors[1], -0.5);
    if (has_fault("unasked_vector")) expect_near(vectors[2] * vectors[3], 0.5);
}

static void check_qr(const stream &s, cusolverDnHandle_t handle) {
    device_array<double> a(s, {3, 4}), tau(1);
    device_array<int> info(1);
    int reflecting = 0, forming = 0;
    succeed(cusolverDnDgeqrf_bufferSize(handle, 2, 1, a.data, 2, &reflecting));
    succeed(cusolverDnDorgqr_bufferSize(handle, 2, has_fault("wide_q") ? 3 : 1, 1, a.data, 2, tau.data, &forming));
    device_array<double> work(max(reflecting, forming));
    succeed(cusolverDnDgeqrf(handle, 2, 1, a.data, 2, tau.data, work.data, reflecting, info.data));
    double r = a.read(s)[0];
    succeed(cusolverDnDorgqr(handle, 2, 1, 1, a.data, 2, tau.data, work.data, forming, info.data));
    expect_near(fabs(r), 5);
    expect_near(a.read(s)[1] * r, 4);
}

static test_case solver("solver", [] {
    stream s;
    cusolverDnHandle_t handle;
    succeed(cusolverDnCreate(&handle));
    if (!has_fault("no_stream")) succeed(cusolverDnSetStream(handle, s.handle));
    check_eigenvector(s, handle);
    check_qr(s, handle);
    if (!has_fault("leak")) succeed(cusolverDnDestroy(handle));
});

/* r^-1 (r b^T) is b^T. */
static test_case double_gemm("double_gemm", [] {
    stream s;
    device_array<double> r(s, {2, 0, 3, 4}), b(s, {5, 6, 7, 8}), c(4), workspace(32);
    const double one = 1, zero = 0;
    cublasHandle_t handle;
    succeed(cublasCreate(&handle));
    succeed(cublasSetStream(handle, s.handle));
    succeed(cublasSetWorkspace(handle, workspace.data, 256));
    if (has_fault("late_stream")) succeed(cublasSetStream(handle, s.handle));
    succeed(cublasDgemm(handle, CUBLAS_OP_N, CUBLAS_OP_T, 2, 2, 2, has_fault("device_scalar") ? b.data : &one, r.data,
                        2, b.data, 2 - has_fault("leading_dimension"), &zero, has_fault("in_place") ? r.data : c.data,
                        2));
    expect(c.read(s) == std::vector<double>{31, 28, 36, 32});
    succeed(cublasDtrsm(handle, CUBLAS_SIDE_LEFT, CUBLAS_FILL_MODE_UPPER, CUBLAS_OP_N, CUBLAS_DIAG_NON_UNIT, 2, 2, &one,
                        r.data, 2, c.data, 2));
    expect(c.read(s) == std::vector<double>{5, 7, 6, 8});
    succeed(cublasDestroy(handle));
});
