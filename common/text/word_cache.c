#include "common/text/word_cache.h"

#include <stdlib.h>
#include <xxhash.h>

enum { LINES = 1 << LM_WORD_LINE_BITS, LONG_WORDS = 1 << 14 };

typedef struct lm_long_word {
    uint8_t bytes, count, text[46];
    int32_t ids[20];
} long_word;

void lm_word_cache_open(lm_word_cache *cache) {
    *cache = (lm_word_cache){lm_alloc_table(LINES * sizeof *cache->lines, 0), lm_alloc(LINES, 1),
                             lm_alloc_table(LONG_WORDS * sizeof(long_word), 0), lm_alloc(LONG_WORDS, 1)};
}

void lm_word_cache_close(lm_word_cache *cache) {
    free(cache->lines);
    free(cache->last_ways);
    free(cache->long_words);
    free(cache->long_tags);
    *cache = (lm_word_cache){0};
}

typedef struct {
    long_word *word; /* NULL if the word is too long even for this table */
    uint8_t *tag, wanted_tag;
} long_slot;

static long_slot long_slot_of(const lm_word_cache *cache, lm_span word) {
    if (word.bytes > (int64_t)sizeof cache->long_words->text) return (long_slot){0};
    uint64_t hash = XXH3_64bits(word.data, (size_t)word.bytes);
    return (long_slot){&cache->long_words[hash % LONG_WORDS], &cache->long_tags[hash % LONG_WORDS],
                       (uint8_t)(hash >> 56)};
}

bool lm_word_cache_get_long(lm_ids *out, const lm_word_cache *cache, lm_span word) {
    long_slot slot = long_slot_of(cache, word);
    if (!slot.word || *slot.tag != slot.wanted_tag ||
        !lm_spans_equal((lm_span){slot.word->text, slot.word->bytes}, word))
        return false;
    memcpy(lm_ids_room(out, LM_COUNT_OF(slot.word->ids)), slot.word->ids, sizeof slot.word->ids);
    out->count += slot.word->count;
    return true;
}

void lm_word_cache_put(lm_word_cache *cache, lm_span word, const int32_t *ids, int64_t count) {
    if (word.bytes <= LM_SHORT_WORD_BYTES && count <= LM_SHORT_WORD_IDS) {
        lm_word_key key = lm_word_key_of(word);
        uint32_t line = lm_word_line(key);
        lm_short_word *slot = &cache->lines[line][cache->last_ways[line] ^= 1];
        slot->key = key;
        for (int i = 0; i < LM_SHORT_WORD_IDS; i++)
            slot->ids[i] = i < count ? ids[i] : -1;
        return;
    }
    long_slot slot = long_slot_of(cache, word);
    if (!slot.word || count > LM_COUNT_OF(slot.word->ids)) return;
    *slot.tag = slot.wanted_tag;
    slot.word->bytes = (uint8_t)word.bytes;
    slot.word->count = (uint8_t)count;
    memcpy(slot.word->text, word.data, (size_t)word.bytes);
    memcpy(slot.word->ids, ids, (size_t)count * sizeof *ids);
}
