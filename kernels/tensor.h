/* An lm_tensor is a typed, row-major view of device memory, and is passed by value. Only a back end may read through
 * `data`. */
#pragma once

#include <assert.h>
#include <stdbool.h>

#include "kernels/counts.h"
#include "kernels/dtype.h"

typedef struct {
    void *data; /* This is NULL if an optional tensor is absent. */
    lm_dtype dtype;
    int64_t rows, cols;
    int64_t stride; /* Consecutive rows start this many elements apart. */
} lm_tensor;

/* lm_rounding says how fp32 results are stored in a tensor. Its zero value means rounding to the nearest.
 *
 * Stochastic rounding is for bf16 tensors and 8-bit moments, and goes up or down with the probabilities that make it
 * unbiased. Element (r, c) takes draw first_draw + r * cols + c of the random stream `key`. A value that bf16
 * represents exactly stays as it is, as do NaN and the infinities, and a finite value never becomes infinite. */
typedef struct {
    bool stochastic;
    uint64_t key;
    int64_t first_draw;
} lm_rounding;

/* Widths and strides are multiples of 16 elements, so rows start on a vector boundary in every type. */
static inline int64_t lm_aligned(int64_t elements) {
    return lm_ceil_div(elements, 16) * 16;
}

typedef struct {
    int64_t row, col, rows, cols;
} lm_rectangle;

/* This returns the longest rectangle of consecutive row-major entries that starts at entry `first` of a matrix with
 * `cols` columns and has at most `most` entries. */
static inline lm_rectangle lm_rectangle_at(int64_t cols, int64_t first, int64_t most) {
    int64_t row = first / cols, col = first % cols;
    if (col > 0 || most < cols) return (lm_rectangle){row, col, 1, lm_min(most, cols - col)};
    return (lm_rectangle){row, 0, most / cols, cols};
}

static inline void *lm_element(lm_tensor t, int64_t row, int64_t col) {
    return (char *)t.data + (row * t.stride + col) * lm_dtype_bytes(t.dtype);
}

static inline lm_tensor lm_rows(lm_tensor t, int64_t first, int64_t count) {
    assert(first >= 0 && count >= 0 && first + count <= t.rows);
    return (lm_tensor){lm_element(t, first, 0), t.dtype, count, t.cols, t.stride};
}

static inline lm_tensor lm_cols(lm_tensor t, int64_t first, int64_t count) {
    assert(first >= 0 && count >= 0 && first + count <= t.cols);
    return (lm_tensor){lm_element(t, 0, first), t.dtype, t.rows, count, t.stride};
}

/* This views a [1, n] tensor as [n, 1]. */
static inline lm_tensor lm_column(lm_tensor row) {
    assert(row.rows == 1);
    return (lm_tensor){row.data, row.dtype, row.cols, 1, 1};
}

/* This views a tensor as one long row, including the padding after each of its rows, which the tensor must own. */
static inline lm_tensor lm_flattened(lm_tensor t) {
    return (lm_tensor){t.data, t.dtype, 1, t.rows * t.stride, t.rows * t.stride};
}

/* A region locates a matrix inside a flat buffer, which is a tensor of one row. */
typedef struct {
    int64_t offset, rows, cols, stride;
} lm_region;

static inline lm_tensor lm_view(lm_tensor flat, lm_region region) {
    assert(flat.rows == 1 && region.offset + (region.rows - 1) * region.stride + region.cols <= flat.cols);
    return (lm_tensor){lm_element(flat, 0, region.offset), flat.dtype, region.rows, region.cols, region.stride};
}
