/* Random sets of places in a matrix, drawn on the host, in rising order. Place i looks at lm_uniform(key, i) alone. */
#pragma once

#include <stdint.h>

/* Exactly `count` of `size` places, each set as likely as any other (selection sampling): place i is taken if its draw
 * times the places left is below the number still wanted. */
void lm_support_of_size(int32_t *places, int64_t count, int64_t size, uint64_t key);

/* The places whose draw is below `density`, up to `capacity` of them, and then -1. */
void lm_support_of_density(int32_t *places, int64_t capacity, int64_t size, double density, uint64_t key);
