/* A thread's room for attention's tiles and for fp32 forms of 16-bit tensors. Its size is fixed, so operations go
 * through their tensors in blocks that fit. Training in fp32 touches only its start, and so never gets the other pages.
 */
#pragma once

#include "kernels/tensor.h"

enum {
    LM_PANEL_SIDE = 1024, /* the most rows, and columns, in a block of a product's result */
    LM_PANEL_DEPTH = 256,
    LM_ROW_GAP = 16, /* rows a power of two apart would compete for a few cache sets */
    LM_PANEL_FLOATS = (LM_PANEL_SIDE + LM_ROW_GAP) * (LM_PANEL_DEPTH + LM_ROW_GAP),
    LM_SUM_FLOATS = LM_PANEL_SIDE * (LM_PANEL_SIDE + LM_ROW_GAP),
};

typedef struct {
    float panels[2 * LM_PANEL_FLOATS]; /* of a product's two operands, or attention's tiles */
    float sums[LM_SUM_FLOATS];         /* results before they are rounded */
} lm_scratch;

typedef struct {
    float *next;
    int64_t floats_left;
} lm_scratch_left;

static inline int64_t lm_scratch_stride(int64_t cols) {
    return lm_aligned(cols) + LM_ROW_GAP;
}

/* The next part of the room, with any values. */
static inline lm_tensor lm_scratch_matrix(lm_scratch_left *room, int64_t rows, int64_t cols, int64_t stride) {
    lm_tensor matrix = {room->next, LM_F32, rows, cols, stride};
    assert(rows * stride <= room->floats_left);
    room->next += rows * stride;
    room->floats_left -= rows * stride;
    return matrix;
}

/* An fp32 tensor in the shape of x: x itself if it is fp32, or else the next part of the room. */
static inline lm_tensor lm_scratch_take(lm_scratch_left *room, lm_tensor x) {
    return x.dtype == LM_F32 ? x : lm_scratch_matrix(room, x.rows, x.cols, lm_scratch_stride(x.cols));
}
