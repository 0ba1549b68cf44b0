/* These kernels multiply one row by a matrix (GEMV). Each element of the matrix is used once, so they are bound by
 * memory bandwidth. */
#pragma once

#include "kernels/cpu/vector/elements.h"
#include "kernels/tensor.h"

/* A core has few cache misses in flight for one run of addresses, so several distant rows are read at once. */
enum { ROWS_AT_ONCE = 8, PREFETCH_BYTES = 512 };

/* This takes the dot products of x with `count` rows of m that are `apart` rows from each other. */
static inline __attribute__((always_inline)) void dots_of_rows(float *out, lm_tensor x, lm_tensor m, int64_t first,
                                                               int64_t apart, int count) {
    const int64_t bytes = ELEMENT == LM_F32 ? 4 : 2;
    const lm_dtype x_type = x.dtype == LM_F32 ? LM_F32 : ELEMENT;
    const char *rows[ROWS_AT_ONCE];
    vec sums[ROWS_AT_ONCE] = {0};
    for (int s = 0; s < count; s++)
        rows[s] = (const char *)m.data + (first + s * apart) * m.stride * bytes;
    int64_t i = 0;
    for (; i + LANES <= m.cols; i += LANES) {
        vec values = get_as(x_type, x.data, i, LANES);
        for (int s = 0; s < count; s++) {
            __builtin_prefetch(rows[s] + i * bytes + PREFETCH_BYTES);
            sums[s] += values * get(rows[s], i, LANES);
        }
    }
    for (int s = 0; s < count; s++) {
        if (i < m.cols) sums[s] += get_as(x_type, x.data, i, m.cols - i) * get(rows[s], i, m.cols - i);
        out[first + s * apart] = sum_of_lanes(sums[s]);
    }
}

static void dots(float *out, lm_tensor x, lm_tensor m) {
    int64_t apart = m.rows / ROWS_AT_ONCE;
    for (int64_t r = 0; r < apart; r++)
        dots_of_rows(out, x, m, r, apart, ROWS_AT_ONCE);
    for (int64_t r = apart * ROWS_AT_ONCE; r < m.rows; r++)
        dots_of_rows(out, x, m, r, 0, 1);
}

static void weighted_sum(void *y, const float *weights, lm_tensor m) {
    enum { RUN = 4 }; /* This many vectors of y are accumulated in registers. */
    for (int64_t first = 0; first < m.cols; first += (int64_t)RUN * LANES) {
        vec sums[RUN] = {0};
        for (int64_t r = 0; r < m.rows; r++)
            for (int64_t k = 0, i = first; k < RUN; k++, i += LANES)
                if (i < m.cols) sums[k] += weights[r] * get(m.data, r * m.stride + i, m.cols - i);
        for (int64_t k = 0, i = first; k < RUN && i < m.cols; k++, i += LANES)
            put(y, i, sums[k], m.cols - i);
    }
}
