/* The C and C++ files of the CUDA back end share these declarations. After a failure every operation does nothing. */
#pragma once

#include <assert.h>
#include <cuda_runtime_api.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "kernels/cuda/memory_model.h"
#include "kernels/cuda/module.h"

typedef struct {
    lm_cuda_options options;
    int multiprocessors;
    cudaStream_t stream; /* The compute stream runs everything but collectives. */
    void *scratch;       /* Any one operation may use this workspace until the next begins. */
    void *host_jobs;     /* A multi-tensor launch builds its table in these LM_CUDA_JOB_BYTES. */

    struct lm_cuda_staging *staging;
    struct lm_cuda_matmul_state *matmul;
    struct lm_cuda_pointer_arrays *pointer_arrays;
    struct lm_cuda_solver *solver;
    struct lm_cuda_nccl *nccl;
    int64_t allocated_bytes;
    int64_t last_handle;
    char failure[512];
} lm_cuda;

static inline lm_cuda *lm_cuda_of(const lm_device *device) {
    return (lm_cuda *)device->state;
}

/* The tables follow the scratch memory: first the jobs of one multi-tensor launch, then batched matmuls' pointers. */
enum { LM_CUDA_JOB_BYTES = LM_CUDA_TABLE_BYTES / 2, LM_CUDA_POINTER_BYTES = LM_CUDA_TABLE_BYTES - LM_CUDA_JOB_BYTES };

static inline void *lm_cuda_job_memory(const lm_device *device) {
    return (char *)lm_cuda_of(device)->scratch + LM_CUDA_SCRATCH_BYTES;
}

/* This sets device->failure, unless an earlier failure has set it. */
void lm_cuda_fail(lm_device *device, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* This fails the device unless `result` is success, and returns true as long as the device has not failed. */
bool lm_cuda_check(lm_device *device, cudaError_t result, const char *what);

/* This returns zeroed host memory, or NULL if the device has failed. */
void *lm_cuda_new_state(lm_device *device, size_t bytes);

/* Each of these fills in its own operations in the device table. */
void lm_cuda_install_fill(lm_device *device);
void lm_cuda_install_sparse(lm_device *device);
void lm_cuda_install_formula(lm_device *device);
void lm_cuda_install_sums(lm_device *device);
void lm_cuda_install_summaries(lm_device *device);
void lm_cuda_install_linalg(lm_device *device);
void lm_cuda_install_batched_qr(lm_device *device);
void lm_cuda_install_embedding(lm_device *device);
void lm_cuda_install_rmsnorm(lm_device *device);
void lm_cuda_install_dropout(lm_device *device);
void lm_cuda_install_rope(lm_device *device);
void lm_cuda_install_swiglu(lm_device *device);
void lm_cuda_install_cross_entropy(lm_device *device);
void lm_cuda_install_adam(lm_device *device);
void lm_cuda_install_attention(lm_device *device);
void lm_cuda_install_qk_norm(lm_device *device);

/* These fill in operations too, and also acquire resources that must be closed. */
void lm_cuda_open_memory(lm_device *device);
void lm_cuda_close_memory(lm_device *device);
void lm_cuda_open_matmul(lm_device *device);
void lm_cuda_close_matmul(lm_device *device);
void lm_cuda_open_batched_matmul(lm_device *device);
void lm_cuda_close_batched_matmul(lm_device *device);
void lm_cuda_open_solver(lm_device *device);
void lm_cuda_close_solver(lm_device *device);
void lm_cuda_open_collectives(lm_device *device);
void lm_cuda_close_collectives(lm_device *device);

/* These two go around the host's wait for the compute stream, which may itself wait for other ranks. The second fails
 * the device if the watchdog has aborted the collectives, whose results are then garbage. */
void lm_cuda_begin_wait(lm_device *device);
void lm_cuda_end_wait(lm_device *device);

const char *lm_cuda_get_nccl_id(lm_device *device, lm_cuda_nccl_id *id);
void lm_cuda_init_nccl(lm_device *device, const lm_cuda_nccl_id *id);
void lm_cuda_split_nccl(lm_device *device);

#ifdef __cplusplus
}
#endif
