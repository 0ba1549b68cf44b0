/* These functions call the GEMM of oneDNN or OpenBLAS, on the calling thread alone. */
#pragma once

#include "kernels/cpu/cpu.h"

typedef struct {
    const char *name;
    bool multiplies_bf16;   /* The library has a GEMM on the processor's bf16 instructions. */
    bool openblas_has_avx2; /* OpenBLAS uses AVX2, and the processor has nothing wider. */
} lm_gemm_library;

typedef struct {
    lm_tensor c, a, b;
} lm_gemm_operands;

/* This says whether this build can use AMX or AVX-512 BF16 on this processor. */
bool lm_gemm_has_bf16(void);

/* `level` is the one that the device uses, and `widest_level` the widest that the processor has. */
lm_gemm_library lm_gemm_open(lm_vector_level level, lm_vector_level widest_level);

/* All three operands are fp32. */
void lm_gemm_f32(const lm_gemm_library *library, lm_gemm_operands x, lm_product product);

/* c is fp32. This returns false and leaves c alone unless a and b are bf16 and the library has a bf16 GEMM. The
 * instructions accumulate in fp32, and flush subnormal numbers to 0. */
bool lm_gemm_bf16(const lm_gemm_library *library, lm_gemm_operands x, lm_product product);

static inline int64_t lm_gemm_depth(lm_tensor a, lm_product product) {
    return product.transpose_a ? a.rows : a.cols;
}
