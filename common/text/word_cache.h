/* The ids of recent short words. Direct-mapped and of fixed size: a hit touches one cache line, and no input can make
 * it grow or slow down. One for each thread. */
#pragma once

#include "common/text/utf8.h"

enum { LM_CACHED_WORD_BYTES = 15, LM_CACHED_IDS = 4, LM_WORD_CACHE_BITS = 17 };

/* The word, padded with zeros, and its length in the last byte. */
typedef struct {
    uint64_t low, high;
} lm_word_key;

typedef struct {
    _Alignas(32) lm_word_key key;
    int32_t ids[LM_CACHED_IDS]; /* padded with -1 */
} lm_cached_word;

/* Zeroed means empty. */
typedef struct {
    lm_cached_word words[1 << LM_WORD_CACHE_BITS];
} lm_word_cache;

/* `word` is not empty, and has slack. One that is too long gets a key that no slot holds. Word lengths defeat branch
 * prediction, so there is none. */
static inline lm_word_key lm_word_key_of(lm_span word) {
    static const uint8_t masks[32] = {255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255};
    int64_t bytes = word.bytes < 16 ? word.bytes : 16;
    const uint8_t *mask = masks + 16 - bytes;
    return (lm_word_key){lm_load8(word.data) & lm_load8(mask),
                         (lm_load8(word.data + 8) & lm_load8(mask + 8)) | (uint64_t)bytes << 56};
}

static inline lm_cached_word *lm_word_cache_slot(lm_word_cache *cache, lm_word_key key) {
    uint64_t hash = key.low * 0x9e3779b97f4a7c15u + key.high * 0xbf58476d1ce4e5b9u;
    return &cache->words[hash >> (64 - LM_WORD_CACHE_BITS)];
}

/* Appends the word's ids if the slot holds them. */
static inline bool lm_word_cache_get(lm_ids *out, const lm_cached_word *slot, lm_word_key key) {
    if ((slot->key.low ^ key.low) | (slot->key.high ^ key.high)) return false;
    memcpy(lm_ids_room(out, LM_CACHED_IDS), slot->ids, sizeof slot->ids);
    int count = 0;
    for (int i = 0; i < LM_CACHED_IDS; i++)
        count += slot->ids[i] >= 0;
    out->count += count;
    return true;
}

/* Keeps the ids from `first` on, if they fit. */
static inline void lm_word_cache_put(lm_cached_word *slot, lm_word_key key, const lm_ids *ids, int64_t first) {
    if (ids->count - first > LM_CACHED_IDS) return;
    slot->key = key;
    for (int i = 0; i < LM_CACHED_IDS; i++)
        slot->ids[i] = first + i < ids->count ? ids->data[first + i] : -1;
}
