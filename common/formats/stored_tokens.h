/* Files store tokens as uint16 or uint32, and `token_bytes` tells which. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* This returns the highest id, or 0 for no tokens. */
uint32_t lm_highest_token(const void *tokens, int token_bytes, int64_t count);

/* This returns the index of the first `id`, or `count` if there is none. */
int64_t lm_find_token(const void *tokens, int token_bytes, int64_t count, uint32_t id);

/* Narrowing keeps the low 16 bits, so the caller checks lm_highest_token first. */
void lm_convert_tokens(void *restrict out, int out_bytes, const void *restrict tokens, int token_bytes, int64_t count);

/* Other programs store tokens as integers of 1, 2, 4 or 8 bytes. */
typedef struct {
    int bytes;
    bool is_signed;
} lm_integer_type;

/* This returns one of them in 64 bits, with its sign extended. */
uint64_t lm_integer_at(const void *integers, lm_integer_type type, int64_t at);

/* This converts them, and returns the index of the first that is negative or above `highest_id`, or else `count`. */
int64_t lm_integers_to_ids(uint32_t *restrict ids, const void *restrict integers, lm_integer_type type, int64_t count,
                           uint32_t highest_id);
