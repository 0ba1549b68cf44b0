/* A character's properties are its general category in the low bits, and flags. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { LM_CODE_POINTS = 0x110000 };

/* These are the two-letter names of the categories, in the order of their numbers. */
#define LM_CATEGORY_NAMES "CsCnCoCcCfLuLlLtLmLoMnMcMeNdNlNoPcPdPsPePiPfPoSmScSkSoZsZlZp"

enum {
    LM_CATEGORY_BITS = 31,
    LM_FIRST_LETTER = 5,
    LM_FIRST_MARK = 10,
    LM_FIRST_NUMBER = 13,
    LM_FIRST_PUNCTUATION = 16,

    LM_IS_DIGIT = 1 << 5,       /* The Digits pre-tokenizer tests this. */
    LM_IS_PUNCTUATION = 1 << 6, /* The Punctuation pre-tokenizer tests this. */
    LM_IS_WORD = 1 << 7,        /* The Whitespace pre-tokenizer and single_word test this. */
    LM_IS_NORMALIZED = 1 << 8,  /* It has a decomposition or a combining class in Unicode 9. */
    LM_IS_ACCENT = 1 << 9,      /* StripAccents tests this. */
};

/* The table is indexed by code point. The first call fills it. */
const uint16_t *lm_character_properties(void);

static inline bool lm_category_in(unsigned properties, unsigned first, unsigned end) {
    return (properties & LM_CATEGORY_BITS) - first < end - first;
}

/* This returns the first character of the lower case. Only U+0130 has a second. */
int32_t lm_lower_case(int32_t point);
