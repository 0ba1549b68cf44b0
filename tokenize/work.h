/* All that the threads need to know of a run. */
#pragma once

#include "common/text/tokenizer.h"
#include "tokenize/plan.h"

typedef struct {
    lm_tokenize_plan *plan;
    const lm_reading *reading;
    const lm_tokenizer_files *files;
    const lm_tokenizer *tokenizer;
    lm_special_spellings specials;
    int token_bytes;
    int threads;
    bool overwrites; /* also the output of another input */
    bool shows_progress;
} lm_tokenize_work;
