/* This is the inner loop of both JSON scanners. It takes sixteen bytes at a time, with SSE2 or NEON, which every build
 * has. */
#pragma once

#include "common/base/buffers.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

enum { LM_LANES = 16 };
typedef uint8_t lm_lanes __attribute__((vector_size(LM_LANES)));
typedef int8_t lm_signed_lanes __attribute__((vector_size(LM_LANES)));

/* Each lane is 0 or -1. The result is LM_LANES if none is set. */
static inline int lm_first_set_lane(lm_signed_lanes marks) {
#ifdef __SSE2__
    return __builtin_ctz((unsigned)_mm_movemask_epi8((__m128i)marks) | 1u << LM_LANES);
#else
    uint64_t halves[2];
    memcpy(halves, &marks, sizeof halves);
    return halves[0] ? __builtin_ctzll(halves[0]) / 8 : halves[1] ? 8 + __builtin_ctzll(halves[1]) / 8 : LM_LANES;
#endif
}

/* This finds the first quote, backslash or control, or with `only_ascii` also a byte from 0x80; else `end`. */
static inline const uint8_t *lm_plain_run_end(const uint8_t *at, const uint8_t *end, bool only_ascii) {
    for (; end - at >= LM_LANES; at += LM_LANES) {
        lm_lanes bytes;
        memcpy(&bytes, at, sizeof bytes);
        lm_signed_lanes low = only_ascii ? (lm_signed_lanes)bytes < ' ' : bytes < ' ';
        int lane = lm_first_set_lane(low | (bytes == '"') | (bytes == '\\'));
        if (lane < LM_LANES) return at + lane;
    }
    while (at < end && *at >= ' ' && *at != '"' && *at != '\\' && !(only_ascii && *at >= 0x80))
        at++;
    return at;
}
