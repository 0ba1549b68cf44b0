/* These helpers work on counts and offsets, which are 64-bit everywhere. */
#pragma once

#include <stdint.h>

typedef struct {
    int64_t first, count;
} lm_interval;

static inline int64_t lm_min(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static inline int64_t lm_max(int64_t a, int64_t b) {
    return a > b ? a : b;
}

static inline int64_t lm_ceil_div(int64_t a, int64_t b) {
    return (a + b - 1) / b;
}
