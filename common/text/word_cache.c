#include "common/text/word_cache.h"

#include <sys/mman.h>
#include <xxhash.h>

lm_word_cache *lm_word_cache_new(void **memory) {
    const size_t huge_page = 2 << 20;
    *memory = lm_alloc(1, sizeof(lm_word_cache) + huge_page);
    lm_word_cache *cache = (lm_word_cache *)((char *)*memory + -(uintptr_t)*memory % huge_page);
    madvise(cache, sizeof *cache, MADV_HUGEPAGE); /* Most lookups would otherwise also miss the TLB. */
    return cache;
}

/* Frequent words come early and take the first slots, so those are replaced only one time in eight. */
static lm_word_slot *choose_slot(lm_word_slot *line, lm_word_key key) {
    bool first_is_free = atomic_load_explicit(&line[0].high, memory_order_relaxed) == 0;
    uint64_t changes = atomic_load_explicit(&line[1].state, memory_order_relaxed) >> 33;
    bool first_is_due = (changes > 0) & ((changes + (lm_word_hash(key) >> 32)) % 8 == 0);
    return &line[!(first_is_free | first_is_due)];
}

bool lm_word_cache_put(lm_word_cache *cache, lm_span word, const int32_t *ids, int64_t count) {
    if (word.bytes > LM_SHORT_WORD_BYTES || count > LM_SHORT_WORD_IDS) return false;
    uint64_t fields[LM_SHORT_WORD_IDS];
    for (int i = 0; i < LM_SHORT_WORD_IDS; i++)
        fields[i] = (uint32_t)ids[i] & LM_MAX_TOKENS & -(uint32_t)(i < count);
    lm_word_key key = lm_word_key_of(word);
    lm_word_slot *slot = choose_slot(lm_word_line(cache, key), key);
    uint64_t state = atomic_load_explicit(&slot->state, memory_order_relaxed) & ~LM_SLOT_CHANGING;
    if (!atomic_compare_exchange_strong(&slot->state, &state, state | LM_SLOT_CHANGING)) return true;
    atomic_thread_fence(memory_order_release);
    atomic_store_explicit(&slot->low, key.low, memory_order_relaxed);
    atomic_store_explicit(&slot->high, key.high, memory_order_relaxed);
    atomic_store_explicit(&slot->three_ids, fields[0] | fields[1] << LM_ID_BITS | fields[2] << 2 * LM_ID_BITS,
                          memory_order_relaxed);
    uint64_t version = (state >> 32) + 2;
    atomic_store_explicit(&slot->state, version << 32 | (uint64_t)count << LM_ID_BITS | fields[3],
                          memory_order_release);
    return true;
}

enum { SLOTS = 16000, LONGEST = 46, MOST_IDS = 20 }; /* The cache fits within one huge page. */

typedef struct {
    uint8_t bytes, count, text[LONGEST];
    int32_t ids[MOST_IDS];
} long_word;

struct lm_long_words {
    long_word words[SLOTS];
    uint8_t tags[SLOTS]; /* A tag is a byte of a word's hash, so that a miss stays near the processor. */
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
