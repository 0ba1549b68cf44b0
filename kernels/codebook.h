/* The 256 values that a byte of an 8-bit moment stands for, in rising order (Dettmers et al., 2022): 0, 1, and in each
 * decade 10^(i - 6), i = 0..6, the midpoints of 2^i equal parts of [0.1, 1] with both signs, or of 2^(i + 1) parts. */
#pragma once

#include <stdbool.h>

enum { LM_CODES = 256 };

static inline void lm_codebook(float values[LM_CODES], bool is_signed) {
    int zero = is_signed ? LM_CODES / 2 - 1 : 0, count = 0;
    double decade = 1e-6;
    for (int i = 0; i < 7; i++, decade *= 10) {
        int parts = (is_signed ? 1 : 2) << i;
        for (int j = 0; j < parts; j++) {
            count++;
            values[zero + count] = (float)(decade * (0.1 + 0.9 * (j + 0.5) / parts));
            if (is_signed) values[zero - count] = -values[zero + count];
        }
    }
    values[zero] = 0;
    values[LM_CODES - 1] = 1;
}
