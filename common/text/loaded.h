/* What tokenizer.c loads and encoder.c runs. */
#pragma once

#include "common/text/added_tokens.h"
#include "common/text/decoders.h"
#include "common/text/tokenizer.h"

struct lm_tokenizer {
    lm_components parts;
    lm_added_tokens added;
    lm_decoder *decoder;
    lm_error why_no_decoder; /* encoding does without one */
};
