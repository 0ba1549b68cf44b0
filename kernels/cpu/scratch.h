/* Each thread has a scratch buffer for attention's tiles and for fp32 copies of 16-bit tensors. Its size is fixed, so
 * operations go through their tensors in blocks that fit. Training in fp32 touches only its start, so the other pages
 * are never mapped. */
#pragma once

#include "kernels/tensor.h"

enum {
    LM_PANEL_SIDE = 1024, /* A block of a matmul's result has at most this many rows and columns. */
    LM_PANEL_DEPTH = 256,
    LM_ROW_GAP = 16, /* Rows that are a power of two apart would compete for a few cache sets. */
    LM_PANEL_FLOATS = (LM_PANEL_SIDE + LM_ROW_GAP) * (LM_PANEL_DEPTH + LM_ROW_GAP),
    LM_SUM_FLOATS = LM_PANEL_SIDE * (LM_PANEL_SIDE + LM_ROW_GAP),
};

typedef struct {
    float panels[2 * LM_PANEL_FLOATS]; /* These hold a matmul's two operands, or attention's tiles. */
    float sums[LM_SUM_FLOATS];         /* These hold results before they are rounded. */
} lm_scratch;

typedef struct {
    float *next;
    int64_t floats_left;
} lm_scratch_arena;

static inline int64_t lm_scratch_stride(int64_t cols) {
    return lm_aligned(cols) + LM_ROW_GAP;
}

/* This takes the next matrix from the arena, uninitialised. */
static inline lm_tensor lm_scratch_matrix(lm_scratch_arena *arena, int64_t rows, int64_t cols, int64_t stride) {
    lm_tensor matrix = {arena->next, LM_F32, rows, cols, stride};
    assert(rows * stride <= arena->floats_left);
    arena->next += rows * stride;
    arena->floats_left -= rows * stride;
    return matrix;
}

/* This returns an fp32 tensor in the shape of x: x itself if it is fp32, or else the next matrix of the arena. */
static inline lm_tensor lm_scratch_take(lm_scratch_arena *arena, lm_tensor x) {
    return x.dtype == LM_F32 ? x : lm_scratch_matrix(arena, x.rows, x.cols, lm_scratch_stride(x.cols));
}
