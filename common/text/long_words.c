#include "common/text/long_words.h"

#include <xxhash.h>

enum { SLOTS = 16000, LONGEST = 46, MOST_IDS = 20 }; /* within one huge page */

typedef struct {
    uint8_t bytes, count, text[LONGEST];
    int32_t ids[MOST_IDS];
} long_word;

struct lm_long_words {
    long_word words[SLOTS];
    uint8_t tags[SLOTS]; /* a byte of each one's hash, so that a miss stays near the processor */
};

lm_long_words *lm_long_words_new(void) {
    return lm_alloc_table(sizeof(lm_long_words), 0);
}

bool lm_long_words_get(lm_ids *out, const lm_long_words *cache, lm_span word) {
    if (word.bytes > LONGEST) return false;
    uint64_t hash = XXH3_64bits(word.data, (size_t)word.bytes);
    const long_word *slot = &cache->words[hash % SLOTS];
    if (cache->tags[hash % SLOTS] != hash >> 56 || !lm_spans_equal((lm_span){slot->text, slot->bytes}, word))
        return false;
    memcpy(lm_ids_reserve(out, MOST_IDS), slot->ids, sizeof slot->ids);
    out->count += slot->count;
    return true;
}

void lm_long_words_put(lm_long_words *cache, lm_span word, const int32_t *ids, int64_t count) {
    if (word.bytes > LONGEST || count > MOST_IDS) return;
    uint64_t hash = XXH3_64bits(word.data, (size_t)word.bytes);
    long_word *slot = &cache->words[hash % SLOTS];
    cache->tags[hash % SLOTS] = (uint8_t)(hash >> 56);
    slot->bytes = (uint8_t)word.bytes;
    slot->count = (uint8_t)count;
    memcpy(slot->text, word.data, (size_t)word.bytes);
    memcpy(slot->ids, ids, (size_t)count * sizeof *ids);
}
