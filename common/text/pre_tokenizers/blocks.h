/* This classifies 64 bytes of text at once, with a bit for each. */
#pragma once

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "common/base/buffers.h"

enum { LM_BLOCK = 64, LM_LANES = 16 };
_Static_assert((int)LM_BLOCK <= (int)LM_TEXT_SLACK, "a block may start at the last byte");

typedef int8_t lm_lanes __attribute__((vector_size(LM_LANES))); /* Bytes beyond ASCII are negative. */

/* This returns the sign of each lane. */
static inline uint64_t lm_bits_of(lm_lanes signs) {
#ifdef __SSE2__
    return (uint64_t)_mm_movemask_epi8((__m128i)signs);
#else
    const uint64_t tops = 0x8080808080808080u, gather = 0x0002040810204081u;
    uint64_t halves[2];
    memcpy(halves, &signs, sizeof halves);
    return (halves[0] & tops) * gather >> 56 | (halves[1] & tops) * gather >> 56 << 8;
#endif
}

/* Bit i is about byte i, so `x << 1` reads "after an x". */
typedef struct {
    uint64_t letter, digit, white, space, line_break, apostrophe, wide;
} lm_classes;

static inline lm_classes lm_classify(const uint8_t *block) {
    lm_classes is = {0};
#pragma GCC unroll 4
    for (int at = 0; at < LM_BLOCK; at += LM_LANES) {
        lm_lanes bytes;
        memcpy(&bytes, block + at, sizeof bytes);
        lm_lanes lower = bytes | 0x20;
        is.letter |= lm_bits_of((lower > 'a' - 1) & (lower < 'z' + 1)) << at;
        is.digit |= lm_bits_of((bytes > '0' - 1) & (bytes < '9' + 1)) << at;
        is.white |= lm_bits_of(((bytes > '\t' - 1) & (bytes < '\r' + 1)) | (bytes == ' ')) << at;
        is.space |= lm_bits_of(bytes == ' ') << at;
        is.line_break |= lm_bits_of((bytes == '\r') | (bytes == '\n')) << at;
        is.apostrophe |= lm_bits_of(bytes == '\'') << at;
        is.wide |= lm_bits_of(bytes) << at;
    }
    return is;
}
