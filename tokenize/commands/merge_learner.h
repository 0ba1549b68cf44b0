/* In byte-pair encoding, the most frequent pair of neighbouring tokens becomes a new token, again and again. Of equally
 * frequent pairs, the one with the lower left token wins, and then the one with the lower right token. */
#pragma once

#include "tokenize/commands/word_counts.h"

enum { LM_BYTE_TOKENS = 256 };

/* Merge i makes token LM_BYTE_TOKENS + i. */
typedef struct {
    int32_t left, right;
} lm_merge;

typedef struct {
    int64_t max_merges;
    int64_t min_frequency; /* It is at least 1. */
    int64_t max_token_bytes;
} lm_merge_limits;

typedef struct {
    lm_merge *merges; /* The caller frees them. */
    int64_t count;
    int64_t tokens; /* All the counted words have this many after the last merge. */
} lm_learnt_merges;

/* A byte starts as token_of_byte[byte]. */
lm_learnt_merges lm_learn_merges(const lm_word_counts *words, const uint8_t token_of_byte[LM_BYTE_TOKENS],
                                 lm_merge_limits limits);
