/* `vec` is a SIMD vector of floats in the compiler's own notation, as wide as the instruction set that this file is
 * compiled for. */
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#define VECTOR_NAME "AVX-512"
enum { LANES = 16 };
#elif defined(__AVX2__)
#define VECTOR_NAME "AVX2"
enum { LANES = 8 };
#else
#define VECTOR_NAME "128-bit vectors"
enum { LANES = 4 };
#endif

#ifdef __AVX2__
#include <immintrin.h>
#endif

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t vec_mask __attribute__((vector_size(4 * LANES))); /* a comparison's result: all ones or all zeros */
typedef uint32_t vec_bits __attribute__((vector_size(4 * LANES)));
typedef double wide_vec __attribute__((vector_size(4 * LANES))); /* half as many lanes */

static inline vec splat(float x) {
    return x - (vec){0};
}

static inline vec choose(vec_mask mask, vec yes, vec no) {
    return (vec)((mask & (vec_mask)yes) | (~mask & (vec_mask)no));
}

static inline vec_mask first_lanes(int64_t count) {
    static const int32_t lane_numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    vec_mask lanes;
    memcpy(&lanes, lane_numbers, sizeof lanes);
    return lanes < (int32_t)count;
}

/* `left` is the number of floats from p to the end of the row. Lanes past the end read as 0 and are not written. */
static inline vec load(const float *p, int64_t left) {
    vec x = {0};
    if (__builtin_expect(left >= LANES, 1)) {
        memcpy(&x, p, sizeof x);
        return x;
    }
#if defined(__AVX512F__)
    x = _mm512_maskz_loadu_ps((__mmask16)((1u << left) - 1), p);
#elif defined(__AVX2__)
    x = _mm256_maskload_ps(p, (__m256i)first_lanes(left));
#else
    for (int i = 0; i < left; i++)
        x[i] = p[i];
#endif
    return x;
}

static inline void store(float *p, vec x, int64_t left) {
    if (__builtin_expect(left >= LANES, 1)) {
        memcpy(p, &x, sizeof x);
        return;
    }
#if defined(__AVX512F__)
    _mm512_mask_storeu_ps(p, (__mmask16)((1u << left) - 1), x);
#elif defined(__AVX2__)
    _mm256_maskstore_ps(p, (__m256i)first_lanes(left), x);
#else
    for (int i = 0; i < left; i++)
        p[i] = x[i];
#endif
}

/* The result is b if either argument is NaN. */
static inline vec vec_max(vec a, vec b) {
#if defined(__AVX512F__)
    return _mm512_max_ps(a, b);
#elif defined(__AVX2__)
    return _mm256_max_ps(a, b);
#else
    return choose(a > b, a, b);
#endif
}

/* The result is b if either argument is NaN. */
static inline vec vec_min(vec a, vec b) {
#if defined(__AVX512F__)
    return _mm512_min_ps(a, b);
#elif defined(__AVX2__)
    return _mm256_min_ps(a, b);
#else
    return choose(a < b, a, b);
#endif
}

static inline vec vec_abs(vec x) {
    return (vec)((vec_bits)x & 0x7fffffff);
}

static inline float sum_of_lanes(vec x) {
#ifdef __AVX512F__
    return _mm512_reduce_add_ps(x);
#else
    float sum = 0;
    for (int i = 0; i < LANES; i++)
        sum += x[i];
    return sum;
#endif
}

static inline float max_of_lanes(vec x) {
#ifdef __AVX512F__
    return _mm512_reduce_max_ps(x);
#else
    float highest = x[0];
    for (int i = 1; i < LANES; i++)
        highest = x[i] > highest ? x[i] : highest;
    return highest;
#endif
}

/* This widens the first or the second half of the lanes to fp64. */
static inline wide_vec wide_half(vec x, int half) {
#if defined(__AVX512F__)
    return _mm512_cvtps_pd(half ? _mm512_extractf32x8_ps(x, 1) : _mm512_castps512_ps256(x));
#elif defined(__AVX2__)
    return _mm256_cvtps_pd(half ? _mm256_extractf128_ps(x, 1) : _mm256_castps256_ps128(x));
#else
    return half ? (wide_vec){x[2], x[3]} : (wide_vec){x[0], x[1]};
#endif
}

static inline vec vec_sqrt(vec x) {
    for (int i = 0; i < LANES; i++)
        x[i] = sqrtf(x[i]);
    return x;
}

/* This uses exp(x) = 2^n exp(r) with |r| <= ln(2) / 2, where Taylor's series to r^7 is within 6e-9. The result is 0
 * below -87, so it is never subnormal, and exp(88) above 88. NaN stays NaN. */
static inline vec vec_exp(vec x) {
    const float round_to_integer = 0x1.8p23f, ln2_high = 0x1.62e4p-1f, ln2_low = 0x1.7f7d1cp-20f;
    vec bounded = -vec_max(splat(-88), -vec_max(splat(-87), x));
    vec shifted = bounded * (float)M_LOG2E + round_to_integer, n = shifted - round_to_integer;
    vec r = bounded - n * ln2_high - n * ln2_low;
    vec series = r * (1.0f / 5040) + 1.0f / 720;
    series = (((((series * r + 1.0f / 120) * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f) * r + 1) * r + 1;
    vec power = (vec)(((vec_bits)shifted + 127) << 23); /* n is in the low bits of `shifted` */
    return choose(x < -87.0f, splat(0), series * power);
}

/* Near 0, where the exponential form would cancel, five terms of Lambert's continued fraction are within 1e-8. */
static inline vec vec_tanh(vec x) {
    vec size = vec_abs(x), square = x * x;
    vec_mask is_small = size < 0.75f;
    vec above = choose(is_small, size * square * (14 * square + 315), splat(2));
    vec below = choose(is_small, (15 * square + 420) * square + 945, vec_exp(2 * vec_min(splat(10), size)) + 1);
    vec magnitude = choose(is_small, size, splat(1)) - above / below;
    return (vec)((vec_bits)magnitude | ((vec_bits)x & 0x80000000));
}
