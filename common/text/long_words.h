/* One thread's cache for the words that are too long for word_cache.h, or have too many ids. */
#pragma once

#include "common/base/buffers.h"

typedef struct lm_long_words lm_long_words;

/* It starts empty. Release it with free(). */
lm_long_words *lm_long_words_new(void) LM_NEVER_NULL;

/* Appends the word's ids if it has them. */
bool lm_long_words_get(lm_ids *out, const lm_long_words *cache, lm_span word);

/* Keeps them if they fit. */
void lm_long_words_put(lm_long_words *cache, lm_span word, const int32_t *ids, int64_t count);
