/* The CPU back end. Its arithmetic is in fp32: 16-bit values are widened as they are read, except by products that
 * the processor takes in bf16. */
#pragma once

#include "kernels/device.h"

typedef enum {
    LM_VECTORS_BASELINE,
    LM_VECTORS_AVX2,
    LM_VECTORS_AVX512,
    LM_VECTORS_AVX512_BF16, /* adds the library's bf16 products, which are on AMX where there is that */
} lm_vector_level;

/* The widest that this build runs on this processor. */
lm_vector_level lm_cpu_vector_level(void);

/* The tuned device; false if out of memory. */
bool lm_cpu_open(lm_device *device, const lm_comm *comm, int threads, lm_vector_level level);

/* Plain loops on one thread, summing in fp64: what the tests compare every other device with. */
void lm_reference_open(lm_device *device, const lm_comm *comm);
