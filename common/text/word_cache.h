/* The ids of recent words, for one thread. Its size is fixed, so no input can make it grow or slow down.
 * A short word lies in one of the two ways of a cache line; a longer one, or one with more ids, in a second table. */
#pragma once

#include "common/text/utf8.h"

enum { LM_SHORT_WORD_BYTES = 15, LM_SHORT_WORD_IDS = 4, LM_WORD_LINE_BITS = 17 };

/* The word, padded with zeros, and its length in the last byte. */
typedef struct {
    uint64_t low, high;
} lm_word_key;

typedef struct {
    lm_word_key key;
    int32_t ids[LM_SHORT_WORD_IDS]; /* padded with -1 */
} lm_short_word;

typedef struct lm_word_cache {
    lm_short_word (*lines)[2];
    uint8_t *last_ways; /* of each line, the way that was used last */
    struct lm_long_word *long_words;
    uint8_t *long_tags; /* a byte of each one's hash, so that a miss stays near the processor */
} lm_word_cache;

/* It starts empty. */
void lm_word_cache_open(lm_word_cache *cache);
void lm_word_cache_close(lm_word_cache *cache);

/* `word` is not empty, and has slack. One that is too long gets a key that no line holds. */
static inline lm_word_key lm_word_key_of(lm_span word) {
    static const uint8_t masks[32] = {255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255, 255};
    int64_t bytes = word.bytes < 16 ? word.bytes : 16;
    const uint8_t *mask = masks + 16 - bytes;
    return (lm_word_key){lm_load8(word.data) & lm_load8(mask),
                         (lm_load8(word.data + 8) & lm_load8(mask + 8)) | (uint64_t)bytes << 56};
}

static inline uint32_t lm_word_line(lm_word_key key) {
    return (uint32_t)((key.low * 0x9e3779b97f4a7c15u + key.high * 0xbf58476d1ce4e5b9u) >> (64 - LM_WORD_LINE_BITS));
}

static inline bool lm_word_keys_equal(lm_word_key a, lm_word_key b) {
    return ((a.low ^ b.low) | (a.high ^ b.high)) == 0;
}

/* Writes LM_SHORT_WORD_IDS ids and returns how many count, or -1. Nothing but a miss is left to branch prediction. */
static inline int lm_word_cache_get_short(int32_t *ids, lm_word_cache cache, uint32_t line, lm_word_key key) {
    int way = lm_word_keys_equal(cache.lines[line][1].key, key);
    const lm_short_word *word = &cache.lines[line][way];
    if (!lm_word_keys_equal(word->key, key)) return -1;
    cache.last_ways[line] = (uint8_t)way;
    memcpy(ids, word->ids, sizeof word->ids);
    return LM_SHORT_WORD_IDS + (word->ids[0] >> 31) + (word->ids[1] >> 31) + (word->ids[2] >> 31) +
           (word->ids[3] >> 31);
}

/* Appends the word's ids if the second table has them. */
bool lm_word_cache_get_long(lm_ids *out, const lm_word_cache *cache, lm_span word);

/* Keeps them if they fit. */
void lm_word_cache_put(lm_word_cache *cache, lm_span word, const int32_t *ids, int64_t count);
