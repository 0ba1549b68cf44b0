/* A warp runs its matmuls on tensor cores. In mma.m16n8k16, with g = lane / 4 and t = lane % 4, a lane holds
 *     of a[16, 16]: pairs from (g, 2t), (g + 8, 2t), (g, 2t + 8) and (g + 8, 2t + 8), along the row;
 *     of b[16, 8]:  pairs from (2t, g) and (2t + 8, g), down the column;
 *     of c[16, 8]:  pairs from (g, 2t) and (g + 8, 2t), along the row.
 * ldmatrix gives it the pair from (g, 2t) of each 8 x 8 matrix, or if transposed, the pair down from (2t, g). */
#pragma once

#include <type_traits>

#include "kernels/cuda/flash_attention_tiles.cuh"

constexpr int QUAD = 4; /* This many lanes share a row of an accumulator. */

/* An accumulator is an fp32 matrix [STRIPS * 16, COLS], of which a lane holds FRAGMENT_ROWS x FRAGMENT_COLS. */
template <int STRIPS, int COLS> struct accumulator {
    static constexpr int FRAGMENT_ROWS = 2 * STRIPS, FRAGMENT_COLS = COLS / QUAD;

    float fragments[STRIPS][COLS / 8][4] = {};

    __device__ __forceinline__ float &operator()(int r, int c) {
        return fragments[r / 2][c / 2][r % 2 * 2 + c % 2];
    }

    __device__ __forceinline__ void multiply(float factor) {
#pragma unroll
        for (int r = 0; r < FRAGMENT_ROWS; r++)
#pragma unroll
            for (int c = 0; c < FRAGMENT_COLS; c++)
                (*this)(r, c) *= factor;
    }
};

static __device__ __forceinline__ int fragment_row(int r) {
    return r * 8 + lane_index() / QUAD;
}

static __device__ __forceinline__ int fragment_col(int c) {
    return c / 2 * 8 + c % 2 + lane_index() % QUAD * 2;
}

/* What is too large for fp16 becomes infinite, which is how the loss scale learns of it. */
template <class T> static __device__ __forceinline__ uint32_t rounded_pair(float low, float high) {
    uint32_t bits;
    if constexpr (std::is_same_v<T, __half>) {
        __half2_raw pair = __floats2half2_rn(low, high);
        memcpy(&bits, &pair, sizeof bits);
    } else {
        __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
        memcpy(&bits, &pair, sizeof bits);
    }
    return bits;
}

/* These return this lane's address for ldmatrix to take the quarters of the 16 x 16 square at (row, col), going down
 * first or across first. */
template <class Tile> static __device__ __forceinline__ const char *quarters_down(Tile from, int row, int col) {
    return from.from(row).at(lane_index() % 16, col, lane_index() / 16 * 8);
}

template <class Tile> static __device__ __forceinline__ const char *quarters_across(Tile from, int row, int col) {
    return from.from(row).at(lane_index() % 8 + lane_index() / 16 * 8, col, lane_index() / 8 % 2 * 8);
}

/* A warp's own rows are the left operand of its matmuls. They are either KEPT in registers, or read again for each
 * matmul. */
template <class Head, int STRIPS, bool KEPT> struct own_rows {
    using T = typename Head::T;
    static constexpr int WIDTH = Head::WIDTH;

    tile<Head> shared;
    uint32_t fragments[WIDTH / 16][STRIPS][4];

    __device__ __forceinline__ explicit own_rows(tile<Head> landed) : shared(landed) {
#pragma unroll
        for (int col = 0; col < WIDTH; col += 16)
            if constexpr (KEPT) load_fragments(col);
    }

    __device__ __forceinline__ void load_fragments(int col) {
#pragma unroll
        for (int strip = 0; strip < STRIPS; strip++)
            load_matrices(fragments[col / 16][strip], quarters_down(shared, strip * STRIP, col));
    }

    /* This returns the dot products of these rows with the first COUNT of `others`. */
    template <int COUNT> __device__ __forceinline__ accumulator<STRIPS, COUNT> dot(tile<Head> others) {
        accumulator<STRIPS, COUNT> result;
#pragma unroll
        for (int col = 0; col < WIDTH; col += 16) {
            if constexpr (!KEPT) load_fragments(col);
#pragma unroll
            for (int other = 0; other < COUNT; other += 16) {
                uint32_t b[4];
                load_matrices(b, quarters_across(others, other, col));
#pragma unroll
                for (int strip = 0; strip < STRIPS; strip++) {
                    multiply_add<T>(result.fragments[strip][other / 8], fragments[col / 16][strip], b[0], b[1]);
                    multiply_add<T>(result.fragments[strip][other / 8 + 1], fragments[col / 16][strip], b[2], b[3]);
                }
            }
        }
        return result;
    }
};

/* This does total += probs[., COUNT] others[COUNT, WIDTH], with the probabilities rounded to T. Two fragments c side by
 * side have the layout of one fragment a, so they never leave their lanes. */
template <class Head, int STRIPS, int COUNT, int WIDTH>
static __device__ __forceinline__ void accumulate_matmul(accumulator<STRIPS, WIDTH> &total,
                                                         accumulator<STRIPS, COUNT> &probs, tile<Head> others) {
    using T = typename Head::T;
#pragma unroll
    for (int other = 0; other < COUNT; other += 16) {
        uint32_t a[STRIPS][4];
#pragma unroll
        for (int r = 0; r < 2 * STRIPS; r++) {
            int c = other / QUAD;
            a[r / 2][r % 2] = rounded_pair<T>(probs(r, c), probs(r, c + 1));
            a[r / 2][r % 2 + 2] = rounded_pair<T>(probs(r, c + 2), probs(r, c + 3));
        }
#pragma unroll
        for (int col = 0; col < WIDTH; col += 16) {
            uint32_t b[4];
            load_matrices_transposed(b, quarters_down(others, other, col));
#pragma unroll
            for (int strip = 0; strip < STRIPS; strip++) {
                multiply_add<T>(total.fragments[strip][col / 8], a[strip], b[0], b[1]);
                multiply_add<T>(total.fragments[strip][col / 8 + 1], a[strip], b[2], b[3]);
            }
        }
    }
}

/* The causal mask sets the scores of keys that are later than their queries to -infinity. Row 0 is at `warp_position`,
 * and column 0 at position `other`. This also hides the keys past a sequence's end. */
template <owning OWNED, int STRIPS, int COUNT>
static __device__ __forceinline__ void apply_causal_mask(accumulator<STRIPS, COUNT> &scores, int warp_position,
                                                         int other) {
    if (OWNED == owning::queries ? other + COUNT - 1 <= warp_position : warp_position + STRIPS * STRIP - 1 <= other)
        return;
    int lead = other + fragment_col(0) - warp_position - fragment_row(0);
#pragma unroll
    for (int r = 0; r < scores.FRAGMENT_ROWS; r++)
#pragma unroll
        for (int c = 0; c < scores.FRAGMENT_COLS; c++) {
            int diagonal = r * 8 - c / 2 * 8 - c % 2;
            if (OWNED == owning::queries ? lead > diagonal : lead < diagonal) scores(r, c) = -INFINITY;
        }
}

/* This is dropout for a warp that owns the queries from `warp_position` on. It only zeroes: the scale is applied in
 * fp32, to the accumulators, so that a probability is rounded as it is without dropout. */
template <class Head, int STRIPS> struct query_dropout {
    uint64_t row_keys[2 * STRIPS];

    __device__ __forceinline__ query_dropout(const dropout_mask &mask, block_work work, int warp_position) {
#pragma unroll
        for (int r = 0; r < 2 * STRIPS; r++)
            if constexpr (Head::DROPS) row_keys[r] = work.row_key(mask, warp_position + fragment_row(r));
    }

    /* Column 0 is the key at `position`. */
    template <int COUNT>
    __device__ __forceinline__ void zero(accumulator<STRIPS, COUNT> &values, const dropout_mask &mask, int head,
                                         int position) const {
        uint32_t first_draw = lm_attention_draw(head, position);
#pragma unroll
        for (int r = 0; r < values.FRAGMENT_ROWS; r++)
#pragma unroll
            for (int c = 0; c < values.FRAGMENT_COLS; c++)
                if (!mask.keeps(row_keys[r], first_draw + fragment_col(c))) values(r, c) = 0;
    }
};

/* This rounds a warp's results and writes them out, by way of a tile that no other warp uses. */
template <class Head, class T, int STRIPS, int WIDTH>
static __device__ __forceinline__ void store_accumulator(head_rows<T> to, accumulator<STRIPS, WIDTH> &results,
                                                         tile<Head> staging) {
    __syncwarp();
#pragma unroll
    for (int r = 0; r < results.FRAGMENT_ROWS; r++)
#pragma unroll
        for (int c = 0; c < results.FRAGMENT_COLS; c += 2) {
            char *pack_start = staging.from(r * 8).at(fragment_row(0), c / 2 * PACK, 0);
            reinterpret_cast<uint32_t *>(pack_start)[lane_index() % QUAD] =
                rounded_pair<T>(results(r, c), results(r, c + 1));
        }
    __syncwarp();
    store_tile<STRIPS * STRIP>(to, staging);
}
