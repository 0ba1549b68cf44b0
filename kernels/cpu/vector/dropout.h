/* This file has the row kernel of dropout, for the table in row_kernels.c. */
#pragma once

#include "kernels/cpu/vector/elements.h"
#include "kernels/random.h"

/* The compiler vectorises this loop, unless it has unrolled it first. */
static inline vec dropout_factors(uint64_t row_key, uint32_t first_index, uint32_t threshold, float keep_scale) {
    float factors[LANES];
#pragma GCC unroll 1
    for (uint32_t lane = 0; lane < LANES; lane++)
        factors[lane] = lm_dropout_keeps(row_key, first_index + lane, threshold) ? keep_scale : 0;
    return load(factors, LANES);
}

static void dropout(void *y, const void *x, float rate, uint64_t row_key, uint32_t first_index, bool adds, int64_t n) {
    uint32_t threshold = lm_dropout_threshold(rate);
    float keep_scale = lm_dropout_scale(rate);
    for (int64_t i = 0; i < n; i += LANES) {
        vec kept = get(x, i, n - i) * dropout_factors(row_key, first_index + (uint32_t)i, threshold, keep_scale);
        put(y, i, adds ? get(y, i, n - i) + kept : kept, n - i);
    }
}
