/* These functions read and write rows of LM_ELEMENT, the type that this file is compiled for, as vectors of floats. The
 * conversions equal those of kernels/dtype.h, but for the payload of an fp16 NaN. */
#pragma once

#include "kernels/cpu/vector/vector.h"
#include "kernels/random.h"
#include "kernels/tensor.h"

static const lm_dtype ELEMENT = LM_ELEMENT;

typedef uint16_t vec_halves __attribute__((vector_size(2 * LANES)));

static inline vec_bits extend_halves(vec_halves halves) {
#if defined(__AVX512F__)
    return (vec_bits)_mm512_cvtepu16_epi32((__m256i)halves);
#elif defined(__AVX2__)
    return (vec_bits)_mm256_cvtepu16_epi32((__m128i)halves);
#else
    return __builtin_convertvector(halves, vec_bits);
#endif
}

/* Each lane is below 2^16. */
static inline vec_halves pack_halves(vec_bits bits) {
#if defined(__AVX512F__)
    return (vec_halves)_mm512_cvtepi32_epi16((__m512i)bits);
#elif defined(__AVX2__)
    return (vec_halves)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)bits),
                                        _mm256_extracti128_si256((__m256i)bits, 1));
#else
    return __builtin_convertvector(bits, vec_halves);
#endif
}

static inline vec_bits choose_bits(vec_mask mask, vec_bits yes, vec_bits no) {
    return (vec_bits)choose(mask, (vec)yes, (vec)no);
}

static inline vec from_bf16(vec_halves halves) {
    return (vec)(extend_halves(halves) << 16);
}

static inline vec_halves to_bf16(vec x) {
    vec_bits bits = (vec_bits)x, nearest = bits + 0x7fff + (bits >> 16 & 1);
    vec_mask is_nan = (vec_mask)(bits & 0x7fffffff) > 0x7f800000;
    return pack_halves(choose_bits(is_nan, bits | 0x400000, nearest) >> 16);
}

static inline vec from_f16(vec_halves halves) {
#if defined(__AVX512F__)
    return _mm512_cvtph_ps((__m256i)halves);
#elif defined(__AVX2__)
    return _mm256_cvtph_ps((__m128i)halves);
#else
    vec_bits bits = extend_halves(halves);
    vec_mask magnitude = (vec_mask)bits & 0x7fff;
    vec_mask normal = ((magnitude << 13) + ((127 - 15) << 23)) | ((magnitude >= 0x7c00) & 0x7f800000);
    vec value = choose(magnitude < 0x400, __builtin_convertvector(magnitude, vec) * 0x1p-24f, (vec)normal);
    return (vec)((vec_bits)value | (bits & 0x8000) << 16);
#endif
}

static inline vec_halves to_f16(vec x) {
#if defined(__AVX512F__)
    return (vec_halves)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
    return (vec_halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#else
    vec_bits bits = (vec_bits)x & 0x7fffffff;
    vec magnitude = (vec)bits;
    vec_bits normal = (bits - ((127 - 15) << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    vec_bits subnormal = (vec_bits)(magnitude + 0.5f) - lm_f32_bits(0.5f);
    vec_bits not_finite = (vec_bits)(0x7c00 | (((vec_mask)bits > 0x7f800000) & 0x200));
    vec_bits half = choose_bits(magnitude < 65520.0f, choose_bits(magnitude < 0x1p-14f, subnormal, normal), not_finite);
    return pack_halves(half | ((vec_bits)x >> 16 & 0x8000));
#endif
}

static inline vec_halves load_halves(const uint16_t *p, int64_t left) {
    vec_halves halves;
    if (__builtin_expect(left >= LANES, 1)) {
        memcpy(&halves, p, sizeof halves);
        return halves;
    }
    vec_halves tail = {0};
    for (int i = 0; i < left; i++)
        tail[i] = p[i];
    return tail;
}

static inline void store_halves(uint16_t *p, vec_halves halves, int64_t left) {
    if (__builtin_expect(left >= LANES, 1)) {
        memcpy(p, &halves, sizeof halves);
        return;
    }
    for (int i = 0; i < left; i++)
        p[i] = halves[i];
}

/* These are `load` and `store` for a row of any float type, from its element `at` onwards. */
static inline vec get_as(lm_dtype dtype, const void *row, int64_t at, int64_t left) {
    if (dtype == LM_F32) return load((const float *)row + at, left);
    vec_halves halves = load_halves((const uint16_t *)row + at, left);
    return dtype == LM_BF16 ? from_bf16(halves) : from_f16(halves);
}

static inline void put_as(lm_dtype dtype, void *row, int64_t at, vec x, int64_t left) {
    if (dtype == LM_F32)
        store((float *)row + at, x, left);
    else
        store_halves((uint16_t *)row + at, dtype == LM_BF16 ? to_bf16(x) : to_f16(x), left);
}

/* This stores x[n] with stochastic rounding, from element (row, col) of a bf16 tensor onwards and within that row. The
 * compiler vectorises the inner loop. */
static inline void put_stochastically(lm_tensor t, const lm_rounding *rounding, int64_t row, int64_t col,
                                      const float *restrict x, int64_t n) {
    uint16_t *restrict y = (uint16_t *)t.data + row * t.stride + col;
    int64_t first_draw = rounding->first_draw + row * t.cols + col;
    for (int64_t i = 0; i < n;) {
        uint64_t rounding_key = lm_rounding_key(rounding->key, first_draw + i);
        uint32_t draw = (uint32_t)(first_draw + i);
        for (int64_t end = lm_min(n, i + (UINT32_MAX - draw) + 1); i < end; i++, draw++)
            y[i] = (uint16_t)lm_stochastic_round(lm_f32_bits(x[i]), rounding_key, draw);
    }
}

static inline vec get(const void *row, int64_t at, int64_t left) {
    return get_as(ELEMENT, row, at, left);
}

/* This is `get` with `filler` in the lanes past the end. */
static inline vec get_or(const void *row, int64_t at, int64_t left, float filler) {
    return left >= LANES ? get(row, at, LANES) : choose(first_lanes(left), get(row, at, left), splat(filler));
}

static inline void put(void *row, int64_t at, vec x, int64_t left) {
    put_as(ELEMENT, row, at, x, left);
}
