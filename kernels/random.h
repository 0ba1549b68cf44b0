/* Random numbers are counter-based, as in Philox: a draw is a function of a key and an index, never of a thread, a rank
 * or an earlier draw. The data order and the initial weights follow from these formulas, so they are part of what a
 * seed means and must not change. */
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>

#ifdef __CUDACC__
#define LM_ON_ANY_DEVICE static inline __host__ __device__
#else
#define LM_ON_ANY_DEVICE static inline
#endif

/* Each purpose derives its own key from the seed, so that two uses of one seed are independent. */
enum {
    LM_RANDOM_SHARD_ORDER = 1,
    LM_RANDOM_SEQUENCE_ORDER = 2,
    LM_RANDOM_INITIAL_WEIGHTS = 3,
    LM_RANDOM_DROPOUT = 4,
    LM_RANDOM_SUPPORT = 5, /* This chooses the entries of a sparse matrix or of a mask. */
    LM_RANDOM_BASIS = 6,
    LM_RANDOM_NEW_FACTOR = 7,
    LM_RANDOM_PRUNING = 8,
    LM_RANDOM_ROUNDING = 9,
    LM_RANDOM_SAMPLING = 10,
};

/* This is SplitMix64's output function, which is a bijection. */
LM_ON_ANY_DEVICE uint64_t lm_random_mix(uint64_t x) {
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9u;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebu;
    return x ^ (x >> 31);
}

/* This returns draw number `counter` of the stream `key`. The result also serves as the key of a substream. */
LM_ON_ANY_DEVICE uint64_t lm_random_bits(uint64_t key, uint64_t counter) {
    return lm_random_mix(lm_random_mix(key) + (counter + 1) * 0x9e3779b97f4a7c15u);
}

/* This returns a uniform draw in [0, 1). */
LM_ON_ANY_DEVICE float lm_uniform(uint64_t key, int64_t counter) {
    return (float)(lm_random_bits(key, (uint64_t)counter) >> 40) * 0x1p-24f;
}

LM_ON_ANY_DEVICE uint32_t lm_dropout_threshold(float rate) {
    return (uint32_t)((double)rate * 0x1p32);
}

/* Dropout multiplies the values that it keeps by this factor. */
LM_ON_ANY_DEVICE float lm_dropout_scale(float rate) {
    return (float)(1 / (1 - (double)rate));
}

/* This draw uses only 32-bit arithmetic, so it is cheap enough to make for every element. The key must be well
 * mixed. */
LM_ON_ANY_DEVICE uint32_t lm_random_word(uint64_t key, uint32_t index) {
    uint32_t x = (uint32_t)key + index * 0x9e3779b9u;
    x = ((x ^ (x >> 16)) * 0x7feb352du) ^ (uint32_t)(key >> 32);
    x = (x ^ (x >> 15)) * 0x846ca68bu;
    return x ^ (x >> 16);
}

LM_ON_ANY_DEVICE bool lm_dropout_keeps(uint64_t row_key, uint32_t index, uint32_t threshold) {
    return lm_random_word(row_key, index) >= threshold;
}

/* Each run of 2^32 draws of a stream of roundings has a key of its own. */
LM_ON_ANY_DEVICE uint64_t lm_rounding_key(uint64_t key, int64_t draw) {
    return lm_random_mix(key) + (uint64_t)(draw >> 32) * 0x9e3779b97f4a7c15u;
}

/* Stochastic rounding turns the bits of an fp32 value into those of a bf16 one. The 16 bits that are dropped carry into
 * the rest with the probability of their value / 2^16. Nothing carries from the largest bf16 upwards, and a NaN is made
 * quiet. */
LM_ON_ANY_DEVICE uint32_t lm_stochastic_round(uint32_t bits, uint64_t rounding_key, uint32_t draw) {
    int32_t magnitude = (int32_t)(bits & 0x7fffffffu);
    uint32_t noise = lm_random_word(rounding_key, draw) >> 16;
    return ((bits | (magnitude > 0x7f800000 ? 0x400000u : 0)) + (magnitude < 0x7f7f0000 ? noise : 0)) >> 16;
}

/* Attention dropout indexes a probability by its query head and by its key's position in the sequence, which is below
 * 2^20. */
LM_ON_ANY_DEVICE uint32_t lm_attention_draw(uint32_t head, uint32_t key_position) {
    return head << 20 | key_position;
}

typedef struct {
    float radius, angle;
} lm_polar;

/* Draws 2 * pair and 2 * pair + 1 of a stream of standard normal values are this point's x and y (Box-Muller). */
LM_ON_ANY_DEVICE lm_polar lm_normal_polar(uint64_t key, int64_t pair) {
    uint64_t bits = lm_random_bits(key, (uint64_t)pair);
    lm_polar point = {sqrtf(-2 * logf((float)((bits >> 40) + 1) * 0x1p-24f)),
                      (float)(bits & 0xffffffu) * (float)(2 * M_PI * 0x1p-24)};
    return point;
}
