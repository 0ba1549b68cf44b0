/* The word cache has the ids of recent short words, for all threads: what one has worked out, the others find. Its size
 * is fixed, so no input can make it grow or slow down. A word lies in one of the two slots of a cache line. Readers
 * write nothing, and nobody waits: a slot that is being changed counts as a miss. */
#pragma once

#include <stdatomic.h>

#include "common/text/unicode/utf8.h"
#include "common/text/vocabulary.h"

enum { LM_SHORT_WORD_BYTES = 15, LM_SHORT_WORD_IDS = 4, LM_WORD_LINE_BITS = 18 };

/* A key is the word, padded with zeros, and its length in the last byte. */
typedef struct {
    uint64_t low, high;
} lm_word_key;

/* `state` is version << 32 | count << LM_ID_BITS | the fourth id. The version is odd while the slot is being changed.
 */
typedef struct {
    _Atomic uint64_t low, high, three_ids, state;
} lm_word_slot;

#define LM_SLOT_CHANGING (UINT64_C(1) << 32)

typedef struct {
    lm_word_slot lines[1 << LM_WORD_LINE_BITS][2];
} lm_word_cache;

/* `word` is not empty, and has slack. One that is too long gets a key that no slot holds. */
static inline lm_word_key lm_word_key_of(lm_span word) {
    static const uint8_t masks[32] = {255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255};
    int64_t bytes = word.bytes < 16 ? word.bytes : 16;
    const uint8_t *mask = masks + 16 - bytes;
    return (lm_word_key){lm_load8(word.data) & lm_load8(mask),
                         (lm_load8(word.data + 8) & lm_load8(mask + 8)) | (uint64_t)bytes << 56};
}

static inline uint64_t lm_word_hash(lm_word_key key) {
    return key.low * 0x9e3779b97f4a7c15u + key.high * 0xbf58476d1ce4e5b9u;
}

static inline lm_word_slot *lm_word_line(lm_word_cache *cache, lm_word_key key) {
    return cache->lines[lm_word_hash(key) >> (64 - LM_WORD_LINE_BITS)];
}

/* This returns 0 if the slot has the key. */
static inline uint64_t lm_slot_difference(lm_word_slot *slot, lm_word_key key) {
    return (atomic_load_explicit(&slot->low, memory_order_relaxed) ^ key.low) |
           (atomic_load_explicit(&slot->high, memory_order_relaxed) ^ key.high);
}

/* This writes LM_SHORT_WORD_IDS ids and returns how many count, or -1. Nothing but a miss is left to branch
 * prediction. */
static inline int lm_word_cache_get(int32_t *ids, lm_word_slot *line, lm_word_key key) {
    lm_word_slot *slot = &line[lm_slot_difference(&line[1], key) == 0];
    uint64_t state = atomic_load_explicit(&slot->state, memory_order_acquire);
    uint64_t difference = lm_slot_difference(slot, key);
    uint64_t three_ids = atomic_load_explicit(&slot->three_ids, memory_order_relaxed);
    atomic_thread_fence(memory_order_acquire);
    if (difference | (state & LM_SLOT_CHANGING) | (state ^ atomic_load_explicit(&slot->state, memory_order_relaxed)))
        return -1;
    ids[0] = (int32_t)(three_ids & LM_MAX_TOKENS);
    ids[1] = (int32_t)(three_ids >> LM_ID_BITS & LM_MAX_TOKENS);
    ids[2] = (int32_t)(three_ids >> 2 * LM_ID_BITS);
    ids[3] = (int32_t)(state & LM_MAX_TOKENS);
    return (int)((uint32_t)state >> LM_ID_BITS);
}

/* The cache starts empty, and takes memory only where it is used. The caller releases it by freeing *memory. */
lm_word_cache *lm_word_cache_new(void **memory) LM_NEVER_NULL;

/* This returns false if the word or its ids do not fit. `ids` has space for LM_SHORT_WORD_IDS. */
bool lm_word_cache_put(lm_word_cache *cache, lm_span word, const int32_t *ids, int64_t count);

/* Each thread has its own cache for the words that are too long for the shared one, or have too many ids. */
typedef struct lm_long_words lm_long_words;

/* The cache starts empty. The caller releases it with free(). */
lm_long_words *lm_long_words_new(void) LM_NEVER_NULL;

/* This appends the word's ids if the cache has them. */
bool lm_long_words_get(lm_ids *out, const lm_long_words *cache, lm_span word);

/* This keeps the word's ids if they fit. */
void lm_long_words_put(lm_long_words *cache, lm_span word, const int32_t *ids, int64_t count);
