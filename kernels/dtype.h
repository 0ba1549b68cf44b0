/* This file defines the element types, and converts between them on the host. */
#pragma once

#include <stdint.h>
#include <string.h>

typedef enum { LM_F32, LM_BF16, LM_F16, LM_F64, LM_I32, LM_I64, LM_U8 } lm_dtype;

/* These are PyTorch's names of the first three types, which our options use too. The list ends with NULL. */
extern const char *const lm_float_dtype_names[];

static inline int64_t lm_dtype_bytes(lm_dtype dtype) {
    switch (dtype) {
    case LM_U8: return 1;
    case LM_BF16:
    case LM_F16: return 2;
    case LM_F32:
    case LM_I32: return 4;
    default: return 8;
    }
}

/* These read and write element `index` of a host array of any type. A value that is stored as bf16 or fp16 is rounded
 * to fp32 first. */
double lm_host_get(const void *array, lm_dtype dtype, int64_t index);
void lm_host_set(void *array, lm_dtype dtype, int64_t index, double value);

/* This converts fp32 values into a dense array of a compute type, at the same address. */
void lm_round_in_place(float *values, lm_dtype dtype, int64_t count);
/* This converts a dense array of a compute type into fp32 values, at the same address. */
void lm_widen_in_place(float *values, lm_dtype dtype, int64_t count);

static inline uint32_t lm_f32_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float lm_f32_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline float lm_bf16_to_f32(uint16_t bits) {
    return lm_f32_from_bits((uint32_t)bits << 16);
}

/* This rounds to the nearest value, with ties to even. */
static inline uint16_t lm_f32_to_bf16(float value) {
    uint32_t bits = lm_f32_bits(value);
    if ((bits & 0x7fffffffu) > 0x7f800000u) return (uint16_t)(bits >> 16 | 0x40u);
    return (uint16_t)((bits + 0x7fffu + (bits >> 16 & 1u)) >> 16);
}

static inline float lm_f16_to_f32(uint16_t bits) {
    uint32_t sign = (uint32_t)(bits & 0x8000u) << 16, magnitude = bits & 0x7fffu;
    if (magnitude >= 0x7c00u) return lm_f32_from_bits(sign | 0x7f800000u | magnitude << 13);
    if (magnitude < 0x400u) return lm_f32_from_bits(sign | lm_f32_bits((float)magnitude * 0x1p-24f));
    return lm_f32_from_bits(sign | ((magnitude << 13) + ((127u - 15u) << 23)));
}

/* This rounds to the nearest value, with ties to even, so 65520 and above become infinite. */
static inline uint16_t lm_f32_to_f16(float value) {
    uint32_t bits = lm_f32_bits(value), sign = bits >> 16 & 0x8000u, magnitude = bits & 0x7fffffffu;
    if (magnitude > 0x7f800000u) return (uint16_t)(sign | 0x7e00u);
    if (magnitude >= lm_f32_bits(65520.0f)) return (uint16_t)(sign | 0x7c00u);
    /* Floats in [0.5, 1) are 2^-24 apart, as subnormal halves are, so the addition does the rounding. */
    if (magnitude < lm_f32_bits(0x1p-14f))
        return (uint16_t)(sign | (lm_f32_bits(lm_f32_from_bits(magnitude) + 0.5f) - lm_f32_bits(0.5f)));
    magnitude -= (127u - 15u) << 23;
    return (uint16_t)(sign | (magnitude + 0xfffu + (magnitude >> 13 & 1u)) >> 13);
}
