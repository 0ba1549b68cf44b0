/* These functions wrap the fp64 routines of cuSOLVER and cuBLAS, on column-major matrices in device memory. */
#pragma once

#include "kernels/cuda/internal.h"

#ifdef __cplusplus
extern "C" {
#endif

/* This returns the cuBLAS handle, which works on the compute stream and has the scratch as its workspace. */
struct cublasContext *lm_cuda_blas(const lm_device *device);

/* cuSOLVER may use this memory beside a call's operands. */
typedef struct {
    double *work; /* This starts on a 256-byte boundary. */
    int64_t length;
    int32_t *info;
} lm_solver_workspace;

typedef struct {
    const double *data;
    int leading;
    bool transposed;
} lm_solver_operand;

/* These return the doubles of workspace that the calls below need. */
int64_t lm_solver_eigen_work(lm_device *device, int side);
int64_t lm_solver_qr_work(lm_device *device, int length, int count);

/* The columns of a[side, side], which is symmetric and finite and is read from its lower triangle, become its
 * eigenvectors, and values[side] its eigenvalues in ascending order. If the solver does not converge, *w.info is not
 * 0 and both are garbage. The host does not read *w.info, since that would be a wait for the device. */
void lm_solver_eigh(lm_device *device, double *a, double *values, int side, lm_solver_workspace w);

/* This describes the first eigendecomposition that did not converge. Until one fails, `info` is 0. */
typedef struct {
    int32_t info, side;
} lm_solver_failure;

/* A failure reaches the host in three steps, of which none waits. A kernel writes it to the device memory that the
 * first function returns. The second queues a copy of it, after an operation's last eigendecomposition. The third
 * follows every wait for the compute stream, and fails the device if the copy holds a failure. */
lm_solver_failure *lm_solver_failure_on_device(const lm_device *device);
void lm_solver_queue_failure_copy(lm_device *device);
void lm_solver_check_failure_copy(lm_device *device);

/* These two make the Householder QR of a[length, count]. geqrf leaves r in the upper triangle, and the reflectors below
 * it and in tau[count]. orgqr makes q from those. */
void lm_solver_geqrf(lm_device *device, double *a, double *tau, int length, int count, lm_solver_workspace w);
void lm_solver_orgqr(lm_device *device, double *a, const double *tau, int length, int count, lm_solver_workspace w);

/* This sets c[rows, cols] = alpha * a b + beta * c. */
void lm_solver_gemm(lm_device *device, double *c, int leading, int rows, int cols, int depth, lm_solver_operand a,
                    lm_solver_operand b, double alpha, double beta);

/* This sets b[side, side] = r^-1 b, for the upper triangle r. */
void lm_solver_trsm(lm_device *device, double *b, const double *r, int leading, int side);

#ifdef __cplusplus
}
#endif
