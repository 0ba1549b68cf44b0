/* A character's properties: its general category in the low bits, and flags. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { LM_CODE_POINTS = 0x110000 };

/* The two-letter names of the categories, in the order of their numbers. */
#define LM_CATEGORY_NAMES "CsCnCoCcCfLuLlLtLmLoMnMcMeNdNlNoPcPdPsPePiPfPoSmScSkSoZsZlZp"

enum {
    LM_CATEGORY_BITS = 31,
    LM_FIRST_LETTER = 5,
    LM_FIRST_MARK = 10,
    LM_FIRST_NUMBER = 13,
    LM_FIRST_PUNCTUATION = 16,

    LM_IS_DIGIT = 1 << 5,       /* to the Digits pre-tokenizer */
    LM_IS_PUNCTUATION = 1 << 6, /* to the Punctuation pre-tokenizer */
    LM_IS_WORD = 1 << 7,        /* to the Whitespace pre-tokenizer, and to single_word */
    LM_IS_NORMALIZED = 1 << 8,  /* has a decomposition or a combining class in Unicode 9 */
    LM_IS_ACCENT = 1 << 9,      /* to StripAccents */
};

/* Indexed by code point. The first call fills it. */
const uint16_t *lm_character_properties(void);

static inline bool lm_category_in(unsigned properties, unsigned first, unsigned end) {
    return (properties & LM_CATEGORY_BITS) - first < end - first;
}

/* The first character of the lower case. Only U+0130 has a second. */
int32_t lm_lower_case(int32_t point);
