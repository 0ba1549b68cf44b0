/* Random sparse masks, drawn on the host as rising flat indices. Index i depends on lm_uniform(key, i) alone. */
#pragma once

#include <stdint.h>

/* This draws exactly `count` of `size` indices, and each set is as likely as any other (selection sampling): index i is
 * taken if its draw times the indices left is below the number still wanted. */
void lm_sparse_mask_of_count(int32_t *indices, int64_t count, int64_t size, uint64_t key);

/* This gives the indices whose draw is below `density`, up to `capacity` of them, and fills the rest with -1. */
void lm_sparse_mask_of_density(int32_t *indices, int64_t capacity, int64_t size, double density, uint64_t key);
