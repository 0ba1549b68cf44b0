/* In the built-in byte tokenizer, ids 0 to 255 are the bytes of the UTF-8 text, and 256 is the end token. */
#pragma once

#include "common/base/buffers.h"

#define LM_BYTE_TOKENIZER "bytes"
#define LM_BYTE_TOKENIZER_END "<|endoftext|>"

typedef struct {
    char text[3];
} lm_byte_spelling;

/* This returns the visible character, in UTF-8, that stands for `byte` in a ByteLevel vocabulary. */
lm_byte_spelling lm_byte_level_spelling(int byte);

/* This spells each of the bytes so. `buffer` holds twice as many bytes as `bytes`. */
static inline lm_span lm_bytes_spelt(uint8_t *buffer, lm_span bytes) {
    int64_t length = 0;
    for (int64_t i = 0; i < bytes.bytes; i++) {
        lm_byte_spelling spelling = lm_byte_level_spelling(bytes.data[i]);
        memcpy(buffer + length, spelling.text, 2);
        length += spelling.text[1] ? 2 : 1;
    }
    return (lm_span){buffer, length};
}

/* This returns the byte that this code point stands for, or -1. */
int lm_byte_level_byte(int point);

/* This returns the byte tokenizer's tokenizer.json, a ByteLevel BPE without merges. The caller frees it. */
char *lm_byte_tokenizer_json(void);
