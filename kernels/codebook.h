/* A byte of an 8-bit moment indexes the dynamic quantization codebook of Dettmers et al. (2022), which has 256 values
 * in rising order. They are 0, 1, and in each decade 10^(i - 6), i = 0..6, the midpoints of equal parts of [0.1, 1]:
 * 2^i parts with both signs in the signed codebook, and 2^(i + 1) parts in the unsigned one. */
#pragma once

#include <float.h>

#include "kernels/random.h"

enum { LM_CODES = 256, LM_CODE_DECADES = 7, LM_CODE_LINES = 2 * LM_CODE_DECADES };
enum { LM_LARGEST_CODE_BLOCK = 2048 }; /* At most this many elements share a scale. */

/* A second moment is never stored as 0. It is a square, so it falls below the codebook long before the first moment
 * beside it does, and the next steps would then be m / eps. Rounding it up only shortens them. */
enum { LM_LOWEST_V_CODE = 1 };

LM_ON_ANY_DEVICE int lm_zero_code(bool is_signed) {
    return is_signed ? LM_CODES / 2 - 1 : 0;
}

LM_ON_ANY_DEVICE float lm_code_value(int code, bool is_signed) {
    int level = code - lm_zero_code(is_signed), part = (level < 0 ? -level : level) - 1, parts = is_signed ? 1 : 2;
    if (level == 0) return 0;
    if (code == LM_CODES - 1) return 1;
    double decade = level < 0 ? -1e-6 : 1e-6;
    for (; part >= parts; parts *= 2) {
        part -= parts;
        decade *= 10;
    }
    return (float)(decade * (0.1 + 0.9 * (part + 0.5) / parts));
}

static inline void lm_codebook(float values[LM_CODES], bool is_signed) {
    for (int code = 0; code < LM_CODES; code++)
        values[code] = lm_code_value(code, is_signed);
}

/* The curve quantizes a magnitude without a search. An entry's level is its distance from the code of 0. The gaps
 * between entries only widen, up to the last but one, so the curve that joins the points (entry, level) is the lowest
 * of a few lines: one into each decade, and one along it. The last gap, up to 1, is narrower, and has a steeper line
 * that lies below the others everywhere else. */
typedef struct {
    float slopes[LM_CODE_LINES], offsets[LM_CODE_LINES];
    float top_slope, top_level; /* The entry 1 has the top level. */
} lm_code_curve;

static inline lm_code_curve lm_code_curve_of(bool is_signed) {
    lm_code_curve curve;
    double decade = 1e-6, previous = 0;
    int level = 1, parts = is_signed ? 1 : 2;
    for (int line = 0; line < LM_CODE_LINES; line += 2, level += parts, parts *= 2) {
        double gap = 0.9 * decade / parts, first = 0.1 * decade + gap / 2, slopes[] = {1 / (first - previous), 1 / gap};
        for (int k = 0; k < 2; k++) {
            curve.slopes[line + k] = (float)slopes[k];
            curve.offsets[line + k] = (float)(level - first * slopes[k]);
        }
        previous = decade - gap / 2;
        decade *= 10;
    }
    curve.top_slope = (float)(1 / (1 - previous));
    curve.top_level = (float)level;
    return curve;
}

/* This returns 1 / scale, raised by two roundings so that a block's largest magnitude never comes out below 1. */
LM_ON_ANY_DEVICE float lm_inverse_scale(float scale) {
    return (1 + 2 * FLT_EPSILON) / fmaxf(scale, FLT_MIN);
}

/* This returns the draw in (0, 1) that is added to a level before it is truncated. The rounding is stochastic because a
 * step changes a second moment by 0.1%, and neighbouring entries differ by 0.35% or far more: the nearest entry would
 * stay the same for ever. */
LM_ON_ANY_DEVICE float lm_code_draw(uint64_t rounding_key, uint32_t draw) {
    return ((float)(int32_t)(lm_random_word(rounding_key, draw) >> 18) + 0.5f) * 0x1p-14f;
}
