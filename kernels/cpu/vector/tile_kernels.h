/* These are flash attention's inner loops, on matrices that stay in a core's caches. There is one table for each
 * instruction set.
 *
 * A tile of scores is [keys, queries], so that a query is a lane and the softmax never sums across a vector. Query j
 * sees the keys up to j + lead. The rows of such tiles, and the arrays with a value for each query, are padded to whole
 * vectors: the lanes past the last query are overwritten, and mean nothing. */
#pragma once

#include "kernels/device.h"

typedef struct {
    /* This sets to = from^T, in any float types. Zeros fill the columns of `to` that `from` has no row for. */
    void (*transpose)(lm_tensor to, lm_tensor from);
    /* This sets c = alpha * a b + beta * c in fp32, without packing. beta is 0 or 1, and b cannot be transposed. */
    void (*matmul)(lm_tensor c, lm_tensor a, lm_tensor b, lm_product product);
    /* One step of the online softmax sets row_max = max(row_max, scores), scores = exp(scores - row_max), rescale =
     * exp(the old row_max - row_max), and row_sum = rescale * row_sum + the sum of the new scores. */
    void (*online_softmax)(lm_tensor scores, int64_t lead, float *row_max, float *row_sum, float *rescale);
    /* This sets scores = exp(scores - log_sum_exp), and then d = scores * (d - delta). */
    void (*softmax_backward)(lm_tensor d, lm_tensor scores, int64_t lead, const float *log_sum_exp, const float *delta);
    /* This multiplies x by `factors`, which has either one row for all of x's rows or one for each. */
    void (*scale)(lm_tensor x, lm_tensor factors);
} lm_tile_kernels;

extern const lm_tile_kernels lm_tile_kernels_baseline, lm_tile_kernels_avx2, lm_tile_kernels_avx512;
