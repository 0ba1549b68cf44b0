/* A division assigns sequences to ranks and micro-batches by their sizes alone, so that every rank finds the same
 * answer. Both assignments are greedy: the largest sequence goes first, to the least loaded bin. Loads then differ
 * by at most one sequence. */
#pragma once

#include <stdint.h>

typedef struct {
    int64_t max_sequences, max_size;
    int64_t capacity; /* A micro-batch holds this many positions, which is at least max_size. */
    int rank, world_size;
} lm_division_spec;

typedef struct lm_division_bin lm_division_bin;

/* A zeroed division is closed. */
typedef struct {
    lm_division_spec spec;
    int32_t *sizes; /* [max_sequences]; the caller fills it. */

    /* This rank's micro-batch m is sequences[starts[m] .. starts[m + 1]), in rising order. Sequences of size 0 are in
     * none. */
    int64_t micro_batches;
    int32_t *sequences, *starts;

    int32_t *order, *bin_of, *rank_starts, *size_starts;
    lm_division_bin *heap;
} lm_division;

void lm_division_open(lm_division *division, lm_division_spec spec);
void lm_division_close(lm_division *division);

/* This divides sequences [0, count), into the same number of micro-batches on every rank and at least one. */
void lm_divide(lm_division *division, int64_t count);
