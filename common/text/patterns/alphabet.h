/* The characters that a pattern can tell apart, as bytes. ASCII stands for itself. Beyond it, characters that lie in
 * the same ones of the pattern's sets share a letter, from 0x80 on. */
#pragma once

#include "common/text/patterns/character_set.h"

enum { LM_WIDE_LETTERS = 128 };

/* Start from zero. */
typedef struct {
    int32_t *starts;  /* [count]: ascending; no set begins or ends between one and the next */
    uint8_t *letters; /* [count] */
    int64_t count;
    uint8_t *of_point; /* [LM_CODE_POINTS] */
} lm_alphabet;

/* False if the sets, which are tidy, need more than LM_WIDE_LETTERS. */
bool lm_alphabet_make(lm_alphabet *alphabet, const lm_character_set *sets, int64_t set_count);
void lm_alphabet_free(lm_alphabet *alphabet);

/* Appends a class in PCRE2's syntax that has the letters of one of those sets. */
void lm_alphabet_write_class(lm_text *out, const lm_alphabet *alphabet, const lm_character_set *set);

/* Appends a letter for each character. */
void lm_alphabet_spell(lm_text *out, const lm_alphabet *alphabet, lm_span text);
