/* What the CUDA back end's files share, in C and in C++. After a failure every operation does nothing. */
#pragma once

#include <assert.h>
#include <cuda_runtime_api.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "kernels/cuda/module.h"
#include "kernels/cuda/outline.h"

typedef struct {
    lm_cuda_options options;
    int multiprocessors;
    cudaStream_t stream; /* everything but collectives */
    void *scratch;       /* any one operation's, until the next begins */
    void *host_jobs;     /* LM_CUDA_JOB_BYTES, in which a multi-tensor launch gathers its table */

    struct lm_cuda_staging *staging;
    struct lm_cuda_products *products;
    struct lm_cuda_pointer_arrays *pointer_arrays;
    struct lm_cuda_solver *solver;
    struct lm_cuda_group *group;
    int64_t held_bytes;
    int64_t last_ticket;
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

/* Sets device->failure, unless an earlier one has. */
void lm_cuda_fail(lm_device *device, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* The same unless `result` is success. True while the device has not failed. */
bool lm_cuda_check(lm_device *device, cudaError_t result, const char *what);

/* Zeroed host memory, or NULL if the device has failed. */
void *lm_cuda_new_state(lm_device *device, size_t bytes);
/* Sets device->memory_bytes from what is free now. */
void lm_cuda_measure_memory(lm_device *device);

/* Each sets its own slots of the table. */
void lm_cuda_install_fill(lm_device *device);
void lm_cuda_install_sparse(lm_device *device);
void lm_cuda_install_formula(lm_device *device);
void lm_cuda_install_sums(lm_device *device);
void lm_cuda_install_summaries(lm_device *device);
void lm_cuda_install_factoring(lm_device *device);
void lm_cuda_install_embedding(lm_device *device);
void lm_cuda_install_norm(lm_device *device);
void lm_cuda_install_layers(lm_device *device);
void lm_cuda_install_loss(lm_device *device);
void lm_cuda_install_adam(lm_device *device);
void lm_cuda_install_attention(lm_device *device);
void lm_cuda_install_qk_norm(lm_device *device);

/* These also hold resources. */
void lm_cuda_open_memory(lm_device *device);
void lm_cuda_close_memory(lm_device *device);
void lm_cuda_open_products(lm_device *device);
void lm_cuda_close_products(lm_device *device);
void lm_cuda_open_batched_matmul(lm_device *device);
void lm_cuda_close_batched_matmul(lm_device *device);
void lm_cuda_open_solver(lm_device *device);
void lm_cuda_close_solver(lm_device *device);
void lm_cuda_open_collectives(lm_device *device);
void lm_cuda_close_collectives(lm_device *device);

/* Around the host's wait for the computing stream, which may wait for other ranks. The second fails the
 * device if the watchdog has aborted the collectives, whose results are then garbage. */
void lm_cuda_begin_wait(lm_device *device);
void lm_cuda_end_wait(lm_device *device);

const char *lm_cuda_make_group(lm_device *device, lm_cuda_group_id *id);
const char *lm_cuda_join_group(lm_device *device, const lm_cuda_group_id *id);

#ifdef __cplusplus
}
#endif
