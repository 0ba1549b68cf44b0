#include "kernels/cpu/vector/tile_kernels.h"

#include "kernels/cpu/vector/elements.h"
#include "kernels/cpu/vector/transpose.h"

#define INLINED static inline __attribute__((always_inline))

/* The accumulators of a matmul's block take three quarters of the vector registers. */
#if defined(__AVX512F__) || defined(__aarch64__)
enum { BLOCK_VECTORS = 4 };
#else
enum { BLOCK_VECTORS = 2 };
#endif
enum { BLOCK_ROWS = 6, LINE_FLOATS = 16 };

INLINED float *at(lm_tensor x, int64_t row, int64_t col) {
    return (float *)x.data + row * x.stride + col;
}

static void transpose(lm_tensor to, lm_tensor from) {
    assert(to.rows == from.cols);
    for (int64_t col = 0; col < to.cols; col += LANES)
        for (int64_t row = 0; row < to.rows; row += LANES) {
            vec square[LANES];
            for (int64_t i = 0; i < LANES; i++)
                square[i] = col + i < from.rows
                                ? get_as(from.dtype, from.data, (col + i) * from.stride + row, from.cols - row)
                                : splat(0);
            transpose_square(square);
            for (int64_t i = 0; i < lm_min(LANES, to.rows - row); i++)
                put_as(to.dtype, to.data, (row + i) * to.stride + col, square[i], to.cols - col);
        }
}

/* Term k of row r of a is a[r * a_row_step + k * a_term_step]. */
typedef struct {
    const float *a, *b;
    float *c;
    int64_t a_row_step, a_term_step, b_stride, c_stride, depth;
    float alpha;
    bool adds;
} block;

/* The last of the `vectors` has only `last_lanes` lanes. */
INLINED void multiply_block(const block *x, int64_t first_row, int rows, int vectors, int64_t last_lanes) {
    const float *a = x->a + first_row * x->a_row_step, *b = x->b;
    float *c = x->c + first_row * x->c_stride;
    vec sums[BLOCK_ROWS][BLOCK_VECTORS];
#pragma GCC unroll 6
    for (int64_t r = 0; r < rows; r++)
        for (int64_t v = 0; v < vectors; v++) {
            sums[r][v] = splat(0);
            if (v * LANES % LINE_FLOATS == 0) __builtin_prefetch(c + r * x->c_stride + v * LANES);
        }
    for (int64_t k = 0; k < x->depth; k++, a += x->a_term_step, b += x->b_stride) {
        vec terms[BLOCK_VECTORS];
        for (int64_t v = 0; v < vectors; v++)
            terms[v] = load(b + v * LANES, v + 1 < vectors ? LANES : last_lanes);
#pragma GCC unroll 6
        for (int64_t r = 0; r < rows; r++)
            for (int64_t v = 0; v < vectors; v++)
                sums[r][v] += a[r * x->a_row_step] * terms[v];
    }
#pragma GCC unroll 6
    for (int64_t r = 0; r < rows; r++, c += x->c_stride)
#pragma GCC unroll 4
        for (int64_t v = 0; v < vectors; v++) {
            int64_t lanes = v + 1 < vectors ? LANES : last_lanes;
            vec scaled = x->alpha * sums[r][v];
            store(c + v * LANES, x->adds ? load(c + v * LANES, lanes) + scaled : scaled, lanes);
        }
}

INLINED void multiply_columns(block x, int64_t rows, int vectors, int64_t last_lanes) {
    int64_t r = 0;
    for (; rows - r >= BLOCK_ROWS && rows - r != 8; r += BLOCK_ROWS) /* 8 is faster as 4 + 4 than as 6 + 1 + 1 */
        multiply_block(&x, r, BLOCK_ROWS, vectors, last_lanes);
    for (; rows - r >= 4; r += 4)
        multiply_block(&x, r, 4, vectors, last_lanes);
    for (; r < rows; r++)
        multiply_block(&x, r, 1, vectors, last_lanes);
}

static void matmul(lm_tensor c, lm_tensor a, lm_tensor b, lm_product how) {
    assert(a.dtype == LM_F32 && b.dtype == LM_F32 && c.dtype == LM_F32);
    assert(!how.transpose_b && (how.beta == 0 || how.beta == 1));
    block x = {.a = a.data,
               .a_row_step = how.transpose_a ? 1 : a.stride,
               .a_term_step = how.transpose_a ? a.stride : 1,
               .b_stride = b.stride,
               .c_stride = c.stride,
               .depth = b.rows,
               .alpha = how.alpha,
               .adds = how.beta != 0};
    for (int64_t col = 0, vectors = 0; col < c.cols; col += vectors * LANES) {
        x.b = at(b, 0, col);
        x.c = at(c, 0, col);
        vectors = lm_max(1, lm_min(BLOCK_VECTORS, (c.cols - col) / LANES));
        if (vectors == BLOCK_VECTORS)
            multiply_columns(x, c.rows, BLOCK_VECTORS, LANES);
        else if (BLOCK_VECTORS > 3 && vectors == 3)
            multiply_columns(x, c.rows, BLOCK_VECTORS - 1, LANES);
        else if (vectors == 2)
            multiply_columns(x, c.rows, 2, LANES);
        else
            multiply_columns(x, c.rows, 1, c.cols - col);
    }
}

/* The causal mask puts `hidden` in the lanes of the queries that come before the key. */
INLINED vec seen_or(vec x, int64_t queries_before_key, float hidden) {
    return queries_before_key <= 0 ? x : choose(first_lanes(queries_before_key), splat(hidden), x);
}

static void online_softmax(lm_tensor scores, int64_t lead, float *row_max, float *row_sum, float *rescale) {
    for (int64_t j = 0; j < scores.cols; j += LANES) {
        vec old_max = load(row_max + j, LANES), new_max = old_max, sum = {0};
        for (int64_t key = 0; key < scores.rows; key++)
            new_max = vec_max(seen_or(load(at(scores, key, j), LANES), key - lead - j, -INFINITY), new_max);
        for (int64_t key = 0; key < scores.rows; key++) {
            vec term = seen_or(vec_exp(load(at(scores, key, j), LANES) - new_max), key - lead - j, 0);
            store(at(scores, key, j), term, LANES);
            sum += term;
        }
        vec factor = vec_exp(old_max - new_max);
        store(row_max + j, new_max, LANES);
        store(row_sum + j, factor * load(row_sum + j, LANES) + sum, LANES);
        store(rescale + j, factor, LANES);
    }
}

static void softmax_backward(lm_tensor d, lm_tensor scores, int64_t lead, const float *log_sum_exp,
                             const float *delta) {
    for (int64_t key = 0; key < scores.rows; key++)
        for (int64_t j = 0; j < scores.cols; j += LANES) {
            vec prob = vec_exp(load(at(scores, key, j), LANES) - load(log_sum_exp + j, LANES));
            vec gradient = prob * (load(at(d, key, j), LANES) - load(delta + j, LANES));
            store(at(scores, key, j), seen_or(prob, key - lead - j, 0), LANES);
            store(at(d, key, j), seen_or(gradient, key - lead - j, 0), LANES);
        }
}

static void scale(lm_tensor x, lm_tensor factors) {
    for (int64_t r = 0; r < x.rows; r++)
        for (int64_t j = 0; j < x.cols; j += LANES)
            store(at(x, r, j), load(at(x, r, j), LANES) * load(at(factors, factors.rows > 1 ? r : 0, j), LANES), LANES);
}

const lm_tile_kernels LM_TILE_KERNELS = {
    .transpose = transpose,
    .matmul = matmul,
    .online_softmax = online_softmax,
    .softmax_backward = softmax_backward,
    .scale = scale,
};
