#include "kernels/dtype.h"

const char *const lm_float_dtype_names[] = {"float32", "bfloat16", "float16", NULL};

double lm_host_get(const void *array, lm_dtype dtype, int64_t index) {
    switch (dtype) {
    case LM_F32: return ((const float *)array)[index];
    case LM_BF16: return lm_bf16_to_f32(((const uint16_t *)array)[index]);
    case LM_F16: return lm_f16_to_f32(((const uint16_t *)array)[index]);
    case LM_F64: return ((const double *)array)[index];
    case LM_I32: return ((const int32_t *)array)[index];
    case LM_I64: return (double)((const int64_t *)array)[index];
    default: return ((const uint8_t *)array)[index];
    }
}

void lm_host_set(void *array, lm_dtype dtype, int64_t index, double value) {
    switch (dtype) {
    case LM_F32: ((float *)array)[index] = (float)value; break;
    case LM_BF16: ((uint16_t *)array)[index] = lm_f32_to_bf16((float)value); break;
    case LM_F16: ((uint16_t *)array)[index] = lm_f32_to_f16((float)value); break;
    case LM_F64: ((double *)array)[index] = value; break;
    case LM_I32: ((int32_t *)array)[index] = (int32_t)value; break;
    case LM_I64: ((int64_t *)array)[index] = (int64_t)value; break;
    default: ((uint8_t *)array)[index] = (uint8_t)value;
    }
}

void lm_round_in_place(float *values, lm_dtype dtype, int64_t count) {
    for (int64_t i = 0; i < count && dtype != LM_F32; i++) {
        uint16_t half = dtype == LM_BF16 ? lm_f32_to_bf16(values[i]) : lm_f32_to_f16(values[i]);
        memcpy((char *)values + i * (int64_t)sizeof half, &half, sizeof half);
    }
}

void lm_widen_in_place(float *values, lm_dtype dtype, int64_t count) {
    for (int64_t i = count - 1; i >= 0 && dtype != LM_F32; i--) {
        uint16_t half;
        memcpy(&half, (char *)values + i * (int64_t)sizeof half, sizeof half);
        values[i] = dtype == LM_BF16 ? lm_bf16_to_f32(half) : lm_f16_to_f32(half);
    }
}
