/* A pseudo-random permutation that is computed, not stored. It fixes what a seed means: do not alter it. */
#pragma once

#include <stdint.h>

/* The image of `index` under the permutation of [0, count) that `key` chooses. Takes constant time on average. */
int64_t lm_permute(int64_t index, int64_t count, uint64_t key);

/* The index that has this image. */
int64_t lm_unpermute(int64_t image, int64_t count, uint64_t key);
