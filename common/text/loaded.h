/* This is what tokenizer.c loads and encoder.c runs. */
#pragma once

#include "common/text/added_tokens.h"
#include "common/text/decoders.h"
#include "common/text/tokenizer.h"
#include "common/text/word_cache.h"

struct lm_tokenizer {
    lm_components parts;
    lm_added_tokens added;
    bool splits_special_tokens, is_export; /* These are copied from lm_tokenizer_files. */
    lm_word_cache *cache;                  /* It lies inside cache_memory. */
    void *cache_memory;
    lm_decoder *decoder;
    lm_error why_no_decoder; /* Encoding works without a decoder. */
};
