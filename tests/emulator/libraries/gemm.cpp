#include "tests/emulator/libraries/gemm.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "tests/emulator/machine/numbers.h"

namespace emulator {

constexpr int64_t TILE = 8;

/* This rounds to ten bits of mantissa, to the nearest with ties away from zero, as cvt.rna.tf32 does. */
static float to_tf32(float value) {
    return std::isnan(value) ? value : float_from_bits((bits_of(value) + 0x1000) & 0xffffe000);
}

static float widen(cudaDataType type, const void *data, int64_t at) {
    if (type == CUDA_R_32F) return static_cast<const float *>(data)[at];
    uint16_t bits = static_cast<const uint16_t *>(data)[at];
    return type == CUDA_R_16BF ? widen_bf16(bits) : widen_f16(bits);
}

static void narrow(cudaDataType type, void *data, int64_t at, float value) {
    if (type == CUDA_R_32F)
        static_cast<float *>(data)[at] = value;
    else if (type == CUDA_R_16BF)
        static_cast<uint16_t *>(data)[at] = __nv_bfloat16_raw(__float2bfloat16_rn(value)).x;
    else
        static_cast<uint16_t *>(data)[at] = __half_raw(__float2half_rn(value)).x;
}

/* This packs an operand that is stored [side, k], or [k, side] if `k_first`, as [tiles][k][TILE]. Zeros pad the last
 * tile. */
static std::vector<float> pack(const stored_matrix &m, bool k_first, bool tf32) {
    int64_t side = k_first ? m.layout.cols : m.layout.rows, k = k_first ? m.layout.rows : m.layout.cols;
    std::vector<float> tiles((side + TILE - 1) / TILE * TILE * k);
    for (int64_t col = 0; col < m.layout.cols; col++)
        for (int64_t row = 0; row < m.layout.rows; row++) {
            int64_t i = k_first ? col : row, step = k_first ? row : col;
            float value = widen(m.layout.type, m.data, col * m.layout.ld + row);
            tiles[(i / TILE * k + step) * TILE + i % TILE] = tf32 ? to_tf32(value) : value;
        }
    return tiles;
}

/* The result is indexed as sums[col][row]. */
EMULATOR_VECTORISED static void multiply_tiles(float (&sums)[TILE][TILE], const float *a, const float *b, int64_t k) {
    eight_floats columns[TILE] = {};
    for (int64_t step = 0; step < k; step++) {
        eight_floats from_a;
        __builtin_memcpy(&from_a, a + step * TILE, sizeof from_a);
#pragma GCC unroll 8
        for (int col = 0; col < TILE; col++)
            columns[col] += from_a * b[step * TILE + col];
    }
    __builtin_memcpy(sums, columns, sizeof columns);
}

void compute(const gemm &p) {
    std::vector<float> a = pack(p.a, p.transpose_a, p.tf32), b = pack(p.b, !p.transpose_b, p.tf32);
    const matrix_layout &d = p.d.layout;
    void *out = const_cast<void *>(p.d.data);
    int64_t k = p.transpose_a ? p.a.layout.rows : p.a.layout.cols,
            split = p.rounds_partial_sums ? k / 2 : (int64_t)(p.algorithm % k);
    for (int64_t left = 0; left < d.cols; left += TILE)
        for (int64_t top = 0; top < d.rows; top += TILE) {
            float first[TILE][TILE], rest[TILE][TILE];
            multiply_tiles(first, &a[top * k], &b[left * k], split);
            multiply_tiles(rest, &a[top * k + split * TILE], &b[left * k + split * TILE], k - split);
            for (int64_t col = left; col < std::min(left + TILE, d.cols); col++)
                for (int64_t row = top; row < std::min(top + TILE, d.rows); row++) {
                    float sum = p.beta == 0 ? 0 : p.beta * widen(d.type, p.c.data, col * p.c.layout.ld + row);
                    float part = first[col - left][row - top];
                    if (p.rounds_partial_sums) {
                        narrow(d.type, out, col * d.ld + row, sum + p.alpha * std::exchange(part, 0));
                        sum = widen(d.type, out, col * d.ld + row);
                    }
                    narrow(d.type, out, col * d.ld + row, sum + p.alpha * (part + rest[col - left][row - top]));
                }
        }
}

} // namespace emulator
