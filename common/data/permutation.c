#include "common/data/permutation.h"

#include <assert.h>
#include <stdbool.h>

#include "kernels/random.h"

/* Narrower halves give so few round functions that some orders of a short list would be favoured. */
enum { ROUNDS = 8, MIN_HALF_BITS = 3 };

/* This is a balanced Feistel network: a bijection on 2 * half_bits bits, whatever the round function. */
static uint64_t encipher(uint64_t value, int half_bits, uint64_t key) {
    uint64_t mask = (UINT64_C(1) << half_bits) - 1, left = value >> half_bits, right = value & mask;
    for (uint64_t round = 0; round < ROUNDS; round++) {
        uint64_t mixed = left ^ (lm_random_bits(key, round << 32 | right) & mask);
        left = right;
        right = mixed;
    }
    return left << half_bits | right;
}

/* This undoes the rounds of encipher, from the last. */
static uint64_t decipher(uint64_t value, int half_bits, uint64_t key) {
    uint64_t mask = (UINT64_C(1) << half_bits) - 1, left = value >> half_bits, right = value & mask;
    for (uint64_t round = ROUNDS; round-- > 0;) {
        uint64_t unmixed = right ^ (lm_random_bits(key, round << 32 | left) & mask);
        right = left;
        left = unmixed;
    }
    return left << half_bits | right;
}

static int64_t walk(int64_t index, int64_t count, uint64_t key, bool backward) {
    assert(index >= 0 && index < count);
    int half_bits = MIN_HALF_BITS;
    while ((uint64_t)(count - 1) >> half_bits >> half_bits)
        half_bits++;
    /* This is cycle walking. The cycle through `index` must return to [0, count), which is over a quarter of the domain
     * for all but short lists. */
    uint64_t value = (uint64_t)index;
    do
        value = backward ? decipher(value, half_bits, key) : encipher(value, half_bits, key);
    while (value >= (uint64_t)count);
    return (int64_t)value;
}

int64_t lm_permute(int64_t index, int64_t count, uint64_t key) {
    return walk(index, count, key, false);
}

int64_t lm_unpermute(int64_t image, int64_t count, uint64_t key) {
    return walk(image, count, key, true);
}
