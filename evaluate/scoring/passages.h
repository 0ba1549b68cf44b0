/* Runs of tokens that a model is to score, each on its own. */
#pragma once

#include "common/base/buffers.h"

/* Its positions + 1 ids start at `first`. The last `scored` are targets, and the others only context. */
typedef struct {
    int64_t first;
    int32_t positions, scored;
    int64_t row, place; /* for its maker: in a corpus, its row and where its first target lies */
} lm_passage;

/* Start from zero. */
typedef struct {
    lm_ids ids;
    lm_passage *items;
    int64_t count, capacity;
    int64_t positions, targets, longest; /* of all of them */
} lm_passages;

/* `passage.first` is set here. Gives the room for its ids, which the caller fills. */
int32_t *lm_passages_add(lm_passages *passages, lm_passage passage);

/* Keeps the memory. */
void lm_passages_clear(lm_passages *passages);
void lm_passages_free(lm_passages *passages);
