/* Of all adjacent pairs, BPE's merge of the lowest rank is joined, the leftmost first, until none is left. */
#pragma once

#include "common/text/components.h"

enum { LM_RANK_BITS = 64 - 2 * LM_ID_BITS, LM_MAX_MERGES = (1 << LM_RANK_BITS) - 1, LM_BUCKET_SLOTS = 4 };

typedef struct {
    /* This is a hash table of left id, right id and rank, in that order of bits. */
    uint64_t (*buckets)[LM_BUCKET_SLOTS];
    int bucket_bits;
    int32_t *merged_ids; /* They are indexed by rank. */
    int32_t count;
} lm_merges;

void lm_merges_reserve(lm_merges *merges, int64_t count);
/* The merge gets the next rank, which replaces an earlier one of this pair. */
void lm_merges_add(lm_merges *merges, int32_t left, int32_t right, int32_t merged);
void lm_merges_free(lm_merges *merges);

/* lm_merge uses the arrays of the scratch from this one on. */
enum { LM_FIRST_MERGE_ARRAY = 1 };

/* This appends what is left of the symbols. The time is linear in `count`. */
void lm_merge(lm_ids *out, lm_model_scratch *scratch, const lm_merges *merges, const int32_t *symbols, int32_t count);
