/* The CPU back end computes in fp32. It widens 16-bit values as it reads them, except in matmuls that the processor
 * runs in bf16. */
#pragma once

#include "kernels/device.h"

typedef enum {
    LM_VECTORS_BASELINE,
    LM_VECTORS_AVX2,
    LM_VECTORS_AVX512,
    LM_VECTORS_AVX512_BF16, /* This adds oneDNN's bf16 GEMM, which uses AMX where the processor has it. */
} lm_vector_level;

/* This returns the widest level that this build can run on this processor. */
lm_vector_level lm_cpu_vector_level(void);

/* This opens the optimized device, and returns false if it is out of memory. */
bool lm_cpu_open(lm_device *device, const lm_comm *comm, int threads, lm_vector_level level);

/* The reference device runs plain loops on one thread and sums in fp64. Tests compare every other device with it. */
void lm_reference_open(lm_device *device, const lm_comm *comm);
