/* Files store tokens as uint16 or uint32, and `token_bytes` tells which. */
#pragma once

#include <stdint.h>

/* This returns the highest id, or 0 for no tokens. */
uint32_t lm_highest_token(const void *tokens, int token_bytes, int64_t count);

/* This returns the index of the first `id`, or `count` if there is none. */
int64_t lm_find_token(const void *tokens, int token_bytes, int64_t count, uint32_t id);

/* Narrowing keeps the low 16 bits, so the caller checks lm_highest_token first. */
void lm_convert_tokens(void *restrict out, int out_bytes, const void *restrict tokens, int token_bytes, int64_t count);
