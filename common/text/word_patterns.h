/* The patterns of the most used tokenizers are written out here, and run several times faster than through PCRE2. Each
 * matches everywhere, so it cuts a text into words. The text has LM_TEXT_SLACK after it. */
#pragma once

#include "common/base/buffers.h"

#define LM_GPT2_PATTERN "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"

/* Llama 3 and GPT-4 have "{1,3}" for `digits`, and Qwen2 has "". */
#define LM_LLAMA3_PATTERN(digits)                                                                                      \
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}" digits                                         \
    "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"

/* These return the end of the word that begins at `start`, which is below text.bytes. */
int64_t lm_gpt2_word_end(lm_span text, int64_t start);
int64_t lm_llama3_word_end(lm_span text, int64_t start, int most_digits);
