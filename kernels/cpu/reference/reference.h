/* The reference device specifies every operation in plain loops. Clarity counts here, and speed does not. */
#pragma once

#include "kernels/cpu/internal.h"

/* A call for each floating-point element would be half of the self-test's time. */
static inline __attribute__((always_inline)) double get(lm_tensor t, int64_t row, int64_t col) {
    int64_t index = row * t.stride + col;
    if (t.dtype == LM_F32) return ((const float *)t.data)[index];
    if (t.dtype == LM_F64) return ((const double *)t.data)[index];
    if (t.dtype == LM_BF16) return lm_bf16_to_f32(((const uint16_t *)t.data)[index]);
    if (t.dtype == LM_F16) return lm_f16_to_f32(((const uint16_t *)t.data)[index]);
    return lm_host_get(t.data, t.dtype, index);
}

static inline void set(lm_tensor t, int64_t row, int64_t col, double value) {
    lm_host_set(t.data, t.dtype, row * t.stride + col, value);
}

static inline void set_rounded(lm_tensor t, lm_rounding rounding, int64_t row, int64_t col, double value) {
    int64_t draw = rounding.first_draw + row * t.cols + col;
    if (rounding.stochastic)
        *(uint16_t *)lm_element(t, row, col) = (uint16_t)lm_stochastic_round(
            lm_f32_bits((float)value), lm_rounding_key(rounding.key, draw), (uint32_t)draw);
    else
        set(t, row, col, value);
}

static inline void add(lm_tensor t, int64_t row, int64_t col, double value) {
    if (t.dtype == LM_F64)
        ((double *)t.data)[row * t.stride + col] += value;
    else
        set(t, row, col, get(t, row, col) + value);
}

#define FOR_EACH(r, c, t)                                                                                              \
    for (int64_t r = 0; (r) < (t).rows; (r)++)                                                                         \
        for (int64_t c = 0; (c) < (t).cols; (c)++)

void lm_reference_install_linalg(lm_device *device);
void lm_reference_install_model_ops(lm_device *device);
void lm_reference_install_adam(lm_device *device);
