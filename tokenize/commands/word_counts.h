/* This module counts the different words of a corpus, in the order in which they first came, and how often each did. */
#pragma once

#include "common/base/buffers.h"

typedef struct {
    int64_t count;
    int32_t start, bytes; /* The word lies here in `spellings`. */
} lm_counted_word;

typedef struct lm_word_slot lm_word_slot;

/* The counts start zeroed. */
typedef struct {
    lm_text spellings;
    lm_counted_word *words;
    int64_t word_count, word_capacity;
    lm_word_slot *slots; /* This hash table of indices in `words` is at most half full. */
    int64_t slot_count;
} lm_word_counts;

/* All spellings together may have this size, which keeps every index of the merge learner within 31 bits. */
enum { LM_MAX_WORD_COUNTS_BYTES = 512 << 20 };

/* The result is false if a new word would pass LM_MAX_WORD_COUNTS_BYTES. */
LM_CHECKED bool lm_word_counts_add(lm_word_counts *counts, lm_span word);
void lm_word_counts_free(lm_word_counts *counts);
