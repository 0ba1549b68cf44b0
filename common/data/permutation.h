/* This pseudo-random permutation is computed, not stored. It fixes what a seed means, so it must not change. */
#pragma once

#include <stdint.h>

/* This returns the image of `index` under the permutation of [0, count) that `key` chooses, in constant time on
 * average. */
int64_t lm_permute(int64_t index, int64_t count, uint64_t key);

/* This returns the index that lm_permute maps to this image. */
int64_t lm_unpermute(int64_t image, int64_t count, uint64_t key);
