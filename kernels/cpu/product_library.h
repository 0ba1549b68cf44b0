/* The libraries' matrix products, each on the calling thread alone. */
#pragma once

#include "kernels/cpu/cpu.h"

typedef struct {
    const char *name;
    bool multiplies_bf16;   /* with the processor's own instructions */
    bool openblas_has_avx2; /* and the processor has nothing wider */
} lm_product_library;

typedef struct {
    lm_tensor c, a, b;
} lm_operands;

/* Whether this build can use AMX or AVX-512 BF16 on this processor. */
bool lm_library_has_bf16(void);

lm_product_library lm_product_library_open(lm_vector_level level);

/* All three are fp32. */
void lm_library_product(const lm_product_library *library, lm_operands x, lm_product product);

/* c is fp32. False, with c as it was, unless a and b are bf16 and the library multiplies that. The instructions sum in
 * fp32, and take subnormal numbers for 0. */
bool lm_library_bf16_product(const lm_product_library *library, lm_operands x, lm_product product);

static inline int64_t lm_product_depth(lm_tensor a, lm_product product) {
    return product.transpose_a ? a.rows : a.cols;
}
