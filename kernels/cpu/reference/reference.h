/* Every operation as plain loops: the specification. Clarity counts here, and speed does not. */
#pragma once

#include "kernels/cpu/internal.h"

static inline double get(lm_tensor t, int64_t row, int64_t col) {
    return lm_host_get(t.data, t.dtype, row * t.stride + col);
}

static inline void set(lm_tensor t, int64_t row, int64_t col, double value) {
    lm_host_set(t.data, t.dtype, row * t.stride + col, value);
}

static inline void add(lm_tensor t, int64_t row, int64_t col, double value) {
    set(t, row, col, get(t, row, col) + value);
}

#define FOR_EACH(r, c, t)                                                                                              \
    for (int64_t r = 0; (r) < (t).rows; (r)++)                                                                         \
        for (int64_t c = 0; (c) < (t).cols; (c)++)

void lm_reference_install_algebra(lm_device *device);
void lm_reference_install_factoring(lm_device *device);
void lm_reference_install_model(lm_device *device);
void lm_reference_install_adam(lm_device *device);
