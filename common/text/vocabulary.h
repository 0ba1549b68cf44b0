/* A vocabulary has the model's tokens, by id and by spelling. Added tokens are not among them, unless the model has
 * them too. */
#pragma once

#include "common/base/buffers.h"
#include "common/formats/tokenizer_json.h"

enum { LM_ID_BITS = 21, LM_MAX_TOKENS = (1 << LM_ID_BITS) - 1, LM_BYTE_VALUES = 256 };

typedef struct {
    lm_span *spellings; /* [size]; data is NULL where no token has the id */
    /* `size` is the highest id plus one, added tokens included, and `count` is the number of the model's tokens. */
    int64_t size, count;
    int64_t longest_bytes;            /* The longest spelling has this many bytes. */
    int32_t byte_ids[LM_BYTE_VALUES]; /* These are the ids of <0x00> to <0xFF>, or -1. */
    lm_text texts;
    int32_t *slots; /* This is a hash table of ids. */
    uint64_t slot_mask;
} lm_vocabulary;

/* The vocabulary starts zeroed. `size` is lm_tokenizer_json_vocab_size's. */
LM_CHECKED lm_status lm_vocabulary_load(lm_vocabulary *vocabulary, json_t *vocab, int64_t size, lm_error *err);
void lm_vocabulary_free(lm_vocabulary *vocabulary);

/* This returns the id, or -1. Of equal spellings the last counts. */
int32_t lm_vocabulary_find(const lm_vocabulary *vocabulary, lm_span spelling);

/* This tells whether each byte of `text` has its <0xNN> token. */
bool lm_vocabulary_has_bytes(const lm_vocabulary *vocabulary, lm_span text);
