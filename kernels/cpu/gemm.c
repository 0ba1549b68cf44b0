#include "kernels/cpu/gemm.h"

#include <cblas.h>
#include <limits.h>
#include <omp.h>
#include <strings.h>

#ifdef LM_HAVE_ONEDNN
#include <oneapi/dnnl/dnnl.h>
#endif

#include "kernels/cpu/internal.h"

enum { MOST_ROWS_TO_PACK = 2048 }; /* OpenBLAS keeps over 1 KB for each row of a. */

/* A single row's stride is that of whatever it was cut from, which may be past the libraries' 32 bits. */
static int leading_dimension(lm_tensor t) {
    int64_t stride = t.rows == 1 ? t.cols : t.stride;
    assert(t.rows <= INT_MAX && stride <= INT_MAX);
    return (int)stride;
}

static void openblas_sgemm(lm_gemm_operands x, lm_product product) {
    int64_t blocks = lm_ceil_div(x.c.rows, MOST_ROWS_TO_PACK);
    for (int64_t index = 0; index < blocks; index++) {
        lm_interval rows = lm_part(x.c.rows, index, blocks);
        lm_tensor a = product.transpose_a ? lm_cols(x.a, rows.first, rows.count) : lm_rows(x.a, rows.first, rows.count);
        cblas_sgemm(CblasRowMajor, product.transpose_a ? CblasTrans : CblasNoTrans,
                    product.transpose_b ? CblasTrans : CblasNoTrans, (int)rows.count, (int)x.c.cols,
                    (int)lm_gemm_depth(a, product), product.alpha, floats(a, 0), leading_dimension(a), floats(x.b, 0),
                    leading_dimension(x.b), product.beta, floats(x.c, rows.first), leading_dimension(x.c));
    }
}

/* oneDNN does not pack the operands of a narrow result. With AVX2 that costs a third of the speed where a deep b has
 * rows a power of two apart, as in the head's backward pass. OpenBLAS always packs, but is the slower with b^T. */
void lm_gemm_f32(const lm_gemm_library *library, lm_gemm_operands x, lm_product product) {
    if (x.c.rows == 0 || x.c.cols == 0) return;
#ifdef LM_HAVE_ONEDNN
    int64_t depth = lm_gemm_depth(x.a, product);
    bool suits_openblas = library->openblas_has_avx2 && !product.transpose_b && depth > LM_PANEL_DEPTH;
    if (!suits_openblas &&
        dnnl_sgemm(product.transpose_a ? 'T' : 'N', product.transpose_b ? 'T' : 'N', x.c.rows, x.c.cols, depth,
                   product.alpha, floats(x.a, 0), leading_dimension(x.a), floats(x.b, 0), leading_dimension(x.b),
                   product.beta, floats(x.c, 0), leading_dimension(x.c)) == dnnl_success)
        return;
#else
    (void)library;
#endif
    openblas_sgemm(x, product);
}

#ifdef LM_HAVE_ONEDNN_BF16
/* oneDNN 2 and 3 export this bf16 form of dnnl_sgemm, but do not declare it. Their declared matmul generates code for
 * each shape, and a packed batch has new shapes in every step. */
dnnl_status_t dnnl_gemm_bf16bf16f32(char transa, char transb, dnnl_dim_t m, dnnl_dim_t n, dnnl_dim_t k, float alpha,
                                    const void *a, dnnl_dim_t lda, const void *b, dnnl_dim_t ldb, float beta, float *c,
                                    dnnl_dim_t ldc);

/* An instruction set has the bits of those that it extends. */
static bool onednn_uses(dnnl_cpu_isa_t set) {
    return (dnnl_get_effective_cpu_isa() & set) == set;
}
#endif

bool lm_gemm_has_bf16(void) {
#ifdef LM_HAVE_ONEDNN_BF16
    return onednn_uses(dnnl_cpu_isa_avx512_core_bf16);
#else
    return false;
#endif
}

bool lm_gemm_bf16(const lm_gemm_library *library, lm_gemm_operands x, lm_product product) {
    if (!library->multiplies_bf16 || x.a.dtype != LM_BF16 || x.b.dtype != LM_BF16) return false;
#ifdef LM_HAVE_ONEDNN_BF16
    return x.c.rows == 0 || x.c.cols == 0 ||
           dnnl_gemm_bf16bf16f32(product.transpose_a ? 'T' : 'N', product.transpose_b ? 'T' : 'N', x.c.rows, x.c.cols,
                                 lm_gemm_depth(x.a, product), product.alpha, x.a.data, leading_dimension(x.a), x.b.data,
                                 leading_dimension(x.b), product.beta, floats(x.c, 0),
                                 leading_dimension(x.c)) == dnnl_success;
#else
    (void)product;
    return false;
#endif
}

static const char *library_name(lm_vector_level level) {
#ifdef LM_HAVE_ONEDNN_BF16
    if (level == LM_VECTORS_AVX512_BF16)
        return onednn_uses(dnnl_cpu_isa_avx512_core_amx) ? "oneDNN with AMX" : "oneDNN with AVX-512 BF16";
#endif
    (void)level;
#ifdef LM_HAVE_ONEDNN
    return "oneDNN";
#else
    return "OpenBLAS";
#endif
}

lm_gemm_library lm_gemm_open(lm_vector_level level, lm_vector_level widest_level) {
    /* These keep the libraries on one thread; our own parallel regions name their thread count. */
    openblas_set_num_threads(1);
    omp_set_num_threads(1);
    /* On a processor that it does not know, OpenBLAS falls back to its oldest kernels. */
    const char *core = openblas_get_corename();
    bool knows_the_core = strcasecmp(core, "Zen") == 0 || strcasecmp(core, "Haswell") == 0;
    return (lm_gemm_library){.name = library_name(level),
                             .multiplies_bf16 = level == LM_VECTORS_AVX512_BF16,
                             .openblas_has_avx2 = widest_level == LM_VECTORS_AVX2 && knows_the_core};
}
