/* transpose_square transposes a square of LANES vectors in registers. */
#pragma once

#include "kernels/cpu/vector/vector.h"

#if defined(__AVX512F__)
/* Each round interleaves row i with row i + 8, which rotates the 8 bits of (row, lane) by one. */
static inline __attribute__((always_inline)) void transpose_square(vec rows[LANES]) {
    const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
#pragma GCC unroll 4
    for (int round = 0; round < 4; round++) {
        vec mixed[LANES];
#pragma GCC unroll 8
        for (int64_t i = 0; i < 8; i++) {
            mixed[2 * i] = _mm512_permutex2var_ps(rows[i], low, rows[i + 8]);
            mixed[2 * i + 1] = _mm512_permutex2var_ps(rows[i], high, rows[i + 8]);
        }
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++)
            rows[i] = mixed[i];
    }
}
#elif defined(__AVX2__)
/* The four squares of 4 x 4 are transposed where they lie, and then two of them are swapped. */
static inline __attribute__((always_inline)) void transpose_square(vec rows[LANES]) {
    vec squares[LANES];
    for (int i = 0; i < LANES; i += 4) {
        vec even_low = _mm256_unpacklo_ps(rows[i], rows[i + 2]), odd_low = _mm256_unpacklo_ps(rows[i + 1], rows[i + 3]);
        vec even_top = _mm256_unpackhi_ps(rows[i], rows[i + 2]), odd_top = _mm256_unpackhi_ps(rows[i + 1], rows[i + 3]);
        squares[i] = _mm256_unpacklo_ps(even_low, odd_low);
        squares[i + 1] = _mm256_unpackhi_ps(even_low, odd_low);
        squares[i + 2] = _mm256_unpacklo_ps(even_top, odd_top);
        squares[i + 3] = _mm256_unpackhi_ps(even_top, odd_top);
    }
    for (int i = 0; i < 4; i++) {
        rows[i] = _mm256_permute2f128_ps(squares[i], squares[i + 4], 0x20);
        rows[i + 4] = _mm256_permute2f128_ps(squares[i], squares[i + 4], 0x31);
    }
}
#else
static inline __attribute__((always_inline)) void transpose_square(vec rows[LANES]) {
    const vec a = rows[0], b = rows[1], c = rows[2], d = rows[3];
    for (int i = 0; i < LANES; i++)
        rows[i] = (vec){a[i], b[i], c[i], d[i]};
}
#endif
