#include "tokenize/commands/word_counts.h"

#include <stdlib.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

enum { FIRST_SLOT_COUNT = 1 << 12 };

struct lm_word_slot {
    uint32_t hash;
    int32_t word_plus_one; /* It is 0 in a free slot. */
};

static void grow_table(lm_word_counts *counts) {
    int64_t slot_count = counts->slot_count ? 2 * counts->slot_count : FIRST_SLOT_COUNT;
    lm_word_slot *slots = lm_alloc(slot_count, sizeof *slots);
    for (int64_t old = 0; old < counts->slot_count; old++) {
        if (!counts->slots[old].word_plus_one) continue;
        int64_t at = counts->slots[old].hash & (slot_count - 1);
        while (slots[at].word_plus_one)
            at = (at + 1) & (slot_count - 1);
        slots[at] = counts->slots[old];
    }
    free(counts->slots);
    counts->slots = slots;
    counts->slot_count = slot_count;
}

bool lm_word_counts_add(lm_word_counts *counts, lm_span word) {
    if (2 * counts->word_count >= counts->slot_count) grow_table(counts);
    uint32_t hash = (uint32_t)XXH3_64bits(word.data, (size_t)word.bytes);
    int64_t mask = counts->slot_count - 1, at = hash & mask;
    for (; counts->slots[at].word_plus_one; at = (at + 1) & mask) {
        lm_counted_word *known = &counts->words[counts->slots[at].word_plus_one - 1];
        if (counts->slots[at].hash == hash && known->bytes == word.bytes &&
            memcmp(counts->spellings.data + known->start, word.data, (size_t)word.bytes) == 0) {
            known->count++;
            return true;
        }
    }
    if (counts->spellings.bytes + word.bytes > LM_MAX_WORD_COUNTS_BYTES) return false;
    counts->words = lm_grow(counts->words, &counts->word_capacity, counts->word_count + 1, sizeof *counts->words);
    counts->words[counts->word_count++] = (lm_counted_word){1, (int32_t)counts->spellings.bytes, (int32_t)word.bytes};
    counts->slots[at] = (lm_word_slot){hash, (int32_t)counts->word_count};
    lm_text_append(&counts->spellings, word.data, word.bytes);
    return true;
}

void lm_word_counts_free(lm_word_counts *counts) {
    free(counts->spellings.data);
    free(counts->words);
    free(counts->slots);
    *counts = (lm_word_counts){0};
}
