/* Attention's inner loops, on matrices that stay in a core's caches. There is one table for each instruction set.
 *
 * A tile of scores is [keys, queries], so that a query is a lane and the softmax never sums across a vector. Query j
 * sees the keys up to j + lead. Rows of such tiles, and the lists with a value for each query, have room for whole
 * vectors: the lanes past the last query are overwritten, and mean nothing. */
#pragma once

#include "kernels/device.h"

typedef struct {
    /* to = from^T, of any float types. Zeros fill the columns of `to` that `from` has no row for. */
    void (*transpose)(lm_tensor to, lm_tensor from);
    /* c = alpha * a b + beta * c, in fp32, with a beta of 0 or 1 and b as it lies. Nothing is packed. */
    void (*product)(lm_tensor c, lm_tensor a, lm_tensor b, lm_product product);
    /* A step of the running softmax: highest = max(highest, scores), scores = exp(scores - highest), and
     * sums = kept * sums + the sum of those, where kept = exp(the highest before - highest). */
    void (*softmax)(lm_tensor scores, int64_t lead, float *highest, float *sums, float *kept);
    /* scores = exp(scores - log_sum_exp), then d = scores * (d - mean_gradient) */
    void (*softmax_backward)(lm_tensor d, lm_tensor scores, int64_t lead, const float *log_sum_exp,
                             const float *mean_gradient);
    /* x *= factors, which has one row for all, or one for each. */
    void (*scale)(lm_tensor x, lm_tensor factors);
} lm_tile_kernels;

extern const lm_tile_kernels lm_tile_kernels_baseline, lm_tile_kernels_avx2, lm_tile_kernels_avx512;
