/* This module reads a pattern in Oniguruma's syntax, which tokenizer.json uses, and says the same in PCRE2's. */
#pragma once

#include "common/text/patterns/character_set.h"

enum { LM_SET_MARK = '@' };

/* An outline starts zeroed. In `text`, each LM_SET_MARK stands for the next of `sets`, which are tidy. */
typedef struct {
    lm_text text;
    lm_character_set *sets;
    int64_t set_count, set_capacity;
} lm_pattern_outline;

/* The message is the name of what cannot be read. */
LM_CHECKED lm_status lm_outline_regex(lm_pattern_outline *outline, lm_span regex, lm_error *err);
void lm_outline_literal(lm_pattern_outline *outline, lm_span literal);
void lm_outline_free(lm_pattern_outline *outline);
