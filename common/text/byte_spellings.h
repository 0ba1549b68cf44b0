/* A ByteLevel vocabulary writes each byte as a visible character. */
#pragma once

#include "common/base/buffers.h"
#include "common/formats/byte_tokenizer.h"

/* `buffer` holds twice as many bytes as `bytes`. */
static inline lm_span lm_bytes_spelt(uint8_t *buffer, lm_span bytes) {
    int64_t length = 0;
    for (int64_t i = 0; i < bytes.bytes; i++) {
        lm_byte_spelling spelling = lm_byte_level_spelling(bytes.data[i]);
        memcpy(buffer + length, spelling.text, 2);
        length += spelling.text[1] ? 2 : 1;
    }
    return (lm_span){buffer, length};
}
