/* Each loop is written once, and inlined with a constant width. Blocks have a fixed length, which is what compilers
 * vectorize at -O2. */
#include "common/formats/stored_tokens.h"

#include <string.h>

enum { BLOCK = 32 };

#define FOR_ONE_WIDTH static inline __attribute__((always_inline))

FOR_ONE_WIDTH uint32_t token_at(const void *tokens, int token_bytes, int64_t at) {
    return token_bytes == 2 ? ((const uint16_t *)tokens)[at] : ((const uint32_t *)tokens)[at];
}

/* The result has the tokens' own type, so that a vector holds as many as it can. */
FOR_ONE_WIDTH uint32_t highest_of_block(const void *tokens, int token_bytes, int64_t first, int64_t count) {
    uint16_t narrow = 0;
    uint32_t wide = 0;
    for (int64_t i = 0; i < count; i++) {
        uint32_t id = token_at(tokens, token_bytes, first + i);
        narrow = (uint16_t)id > narrow ? (uint16_t)id : narrow;
        wide = id > wide ? id : wide;
    }
    return token_bytes == 2 ? narrow : wide;
}

FOR_ONE_WIDTH uint32_t highest(const void *tokens, int token_bytes, int64_t count) {
    if (count < BLOCK) return highest_of_block(tokens, token_bytes, 0, count);
    uint32_t found = highest_of_block(tokens, token_bytes, count - BLOCK, BLOCK);
    for (int64_t at = 0; at + BLOCK < count; at += BLOCK) {
        uint32_t here = highest_of_block(tokens, token_bytes, at, BLOCK);
        found = here > found ? here : found;
    }
    return found;
}

uint32_t lm_highest_token(const void *tokens, int token_bytes, int64_t count) {
    return token_bytes == 2 ? highest(tokens, 2, count) : highest(tokens, 4, count);
}

FOR_ONE_WIDTH int64_t find(const void *tokens, int token_bytes, int64_t count, uint32_t id) {
    int64_t at = 0;
    for (; at + BLOCK <= count; at += BLOCK) {
        int matches = 0;
        for (int i = 0; i < BLOCK; i++)
            matches += token_at(tokens, token_bytes, at + i) == id;
        if (matches) break;
    }
    while (at < count && token_at(tokens, token_bytes, at) != id)
        at++;
    return at;
}

int64_t lm_find_token(const void *tokens, int token_bytes, int64_t count, uint32_t id) {
    return token_bytes == 2 ? find(tokens, 2, count, id) : find(tokens, 4, count, id);
}

FOR_ONE_WIDTH void convert_block(void *restrict out, const void *restrict tokens, int token_bytes, int64_t first,
                                 int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        if (token_bytes == 2)
            ((uint32_t *)out)[first + i] = token_at(tokens, 2, first + i);
        else
            ((uint16_t *)out)[first + i] = (uint16_t)token_at(tokens, 4, first + i);
    }
}

FOR_ONE_WIDTH void convert(void *restrict out, const void *restrict tokens, int token_bytes, int64_t count) {
    int64_t at = 0;
    for (; at + BLOCK <= count; at += BLOCK)
        convert_block(out, tokens, token_bytes, at, BLOCK);
    convert_block(out, tokens, token_bytes, at, count - at);
}

void lm_convert_tokens(void *restrict out, int out_bytes, const void *restrict tokens, int token_bytes, int64_t count) {
    if (out_bytes == token_bytes)
        memcpy(out, tokens, (size_t)(count * token_bytes));
    else if (token_bytes == 2)
        convert(out, tokens, 2, count);
    else
        convert(out, tokens, 4, count);
}

FOR_ONE_WIDTH uint64_t integer_at(const void *integers, int bytes, bool is_signed, int64_t at) {
    uint64_t bits = bytes == 1   ? ((const uint8_t *)integers)[at]
                    : bytes == 8 ? ((const uint64_t *)integers)[at]
                                 : token_at(integers, bytes, at);
    uint64_t sign = (uint64_t)is_signed << (8 * bytes - 1);
    return (bits ^ sign) - sign;
}

uint64_t lm_integer_at(const void *integers, lm_integer_type type, int64_t at) {
    return integer_at(integers, type.bytes, type.is_signed, at);
}

FOR_ONE_WIDTH int64_t to_ids(uint32_t *restrict ids, const void *restrict integers, int bytes, bool is_signed,
                             int64_t count, uint32_t highest_id) {
    for (int64_t at = 0; at < count; at++) {
        uint64_t id = integer_at(integers, bytes, is_signed, at);
        if (id > highest_id) return at;
        ids[at] = (uint32_t)id;
    }
    return count;
}

int64_t lm_integers_to_ids(uint32_t *restrict ids, const void *restrict integers, lm_integer_type type, int64_t count,
                           uint32_t highest_id) {
    switch (type.bytes) {
    case 1: return to_ids(ids, integers, 1, type.is_signed, count, highest_id);
    case 2: return to_ids(ids, integers, 2, type.is_signed, count, highest_id);
    case 4: return to_ids(ids, integers, 4, type.is_signed, count, highest_id);
    default: return to_ids(ids, integers, 8, type.is_signed, count, highest_id);
    }
}
