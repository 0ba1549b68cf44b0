#include "common/text/vocabulary.h"

#include <stdio.h>
#include <stdlib.h>
#include <xxhash.h>

#include "common/text/settings.h"

static int32_t *slot_of(const lm_vocabulary *vocabulary, lm_span spelling) {
    for (uint64_t at = XXH3_64bits(spelling.data, (size_t)spelling.bytes);; at++) {
        int32_t *slot = &vocabulary->slots[at & vocabulary->slot_mask];
        if (*slot < 0 || lm_spans_equal(vocabulary->spellings[*slot], spelling)) return slot;
    }
}

int32_t lm_vocabulary_find(const lm_vocabulary *vocabulary, lm_span spelling) {
    return *slot_of(vocabulary, spelling);
}

bool lm_vocabulary_has_bytes(const lm_vocabulary *vocabulary, lm_span text) {
    for (int64_t i = 0; i < text.bytes; i++)
        if (vocabulary->byte_ids[text.data[i]] < 0) return false;
    return true;
}

/* The spellings still lie in the JSON. */
static lm_status list_spellings(lm_vocabulary *vocabulary, json_t *vocab, lm_error *err) {
    size_t index;
    const char *key;
    json_t *value;
    json_array_foreach(vocab, index, value) {
        if (!json_is_string(json_array_get(value, 0))) return lm_refuse(err, "vocab[%zu] " LM_DAMAGED, index);
        vocabulary->spellings[index] = lm_json_span(json_array_get(value, 0));
    }
    json_object_foreach(vocab, key, value) {
        int32_t id = lm_tokenizer_json_id(value);
        if (id < 0 || id >= vocabulary->size) return lm_refuse(err, "the id of '%s' " LM_DAMAGED, key);
        if (vocabulary->spellings[id].data) return lm_refuse(err, "a second token with the id %d " LM_UNSUPPORTED, id);
        vocabulary->spellings[id] = lm_span_of(key);
    }
    return LM_OK;
}

static void append_key(lm_text *out, lm_span key) {
    lm_span nul = lm_span_of(LM_NUL_IN_KEY);
    for (int64_t at = 0; at < key.bytes;) {
        bool is_nul = key.data[at] == nul.data[0] && lm_span_starts_with(lm_span_part(key, at, key.bytes), nul);
        lm_text_append(out, is_nul ? (const uint8_t *)"" : key.data + at, 1);
        at += is_nul ? nul.bytes : 1;
    }
}

static void keep_spellings(lm_vocabulary *vocabulary) {
    int64_t bytes = 0;
    for (int64_t id = 0; id < vocabulary->size; id++)
        bytes += vocabulary->spellings[id].bytes;
    lm_text_reserve(&vocabulary->texts, bytes); /* The texts then never move. */
    for (int32_t id = 0; id < vocabulary->size; id++) {
        lm_span *spelling = &vocabulary->spellings[id];
        if (!spelling->data) continue;
        int64_t start = vocabulary->texts.bytes;
        append_key(&vocabulary->texts, *spelling);
        *spelling = (lm_span){vocabulary->texts.data + start, vocabulary->texts.bytes - start};
        *slot_of(vocabulary, *spelling) = id;
        if (spelling->bytes > vocabulary->longest_bytes) vocabulary->longest_bytes = spelling->bytes;
    }
}

lm_status lm_vocabulary_load(lm_vocabulary *vocabulary, json_t *vocab, int64_t size, lm_error *err) {
    if (size > LM_MAX_TOKENS) return lm_refuse(err, "a vocabulary of more than %d ids " LM_UNSUPPORTED, LM_MAX_TOKENS);
    vocabulary->size = size;
    vocabulary->count = (int64_t)(json_array_size(vocab) + json_object_size(vocab));
    if (vocabulary->count > size) return lm_refuse(err, "vocab has more tokens than ids, so it " LM_DAMAGED);
    vocabulary->spellings = lm_alloc(size, sizeof *vocabulary->spellings);
    LM_TRY(list_spellings(vocabulary, vocab, err));

    int64_t slots = 2;
    while (slots < 2 * vocabulary->count)
        slots *= 2;
    vocabulary->slots = lm_alloc_table((size_t)slots * sizeof *vocabulary->slots, 0xff);
    vocabulary->slot_mask = (uint64_t)slots - 1;
    keep_spellings(vocabulary);
    for (unsigned byte = 0; byte < LM_BYTE_VALUES; byte++) {
        char spelling[sizeof "<0xFF>"];
        snprintf(spelling, sizeof spelling, "<0x%02X>", byte);
        vocabulary->byte_ids[byte] = lm_vocabulary_find(vocabulary, lm_span_of(spelling));
    }
    return LM_OK;
}

void lm_vocabulary_free(lm_vocabulary *vocabulary) {
    free(vocabulary->spellings);
    free(vocabulary->texts.data);
    free(vocabulary->slots);
}
