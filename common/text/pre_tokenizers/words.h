/* This module cuts a text by one of the patterns of word_patterns.h. */
#pragma once

#include "common/text/components.h"

typedef enum { LM_GPT2_WORDS, LM_LLAMA3_WORDS, LM_QWEN2_WORDS, LM_WORD_PATTERNS } lm_word_pattern;

void lm_put_words(lm_piece_sink *sink, lm_span text, lm_word_pattern pattern);
