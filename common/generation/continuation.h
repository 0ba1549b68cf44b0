/* A continuation is the text of new ids, decoded as they come. A token's text depends on its neighbours: the first
 * loses its space, and a character may lie in several. So each is decoded after the ones before it, and half a
 * character is held back. */
#pragma once

#include "common/text/tokenizer.h"

/* A zeroed continuation is empty. */
typedef struct {
    const lm_tokenizer *tokenizer;
    lm_text text;    /* This is all the text so far, in valid UTF-8. It only grows. */
    lm_ids window;   /* These are the ids whose text was added last, and then those held back. */
    int64_t decoded; /* This many ids of the window have had their text added. */
} lm_continuation;

/* An id that the tokenizer lacks has no text. */
void lm_continuation_start(lm_continuation *continuation, const lm_tokenizer *tokenizer, const lm_ids *prompt);
LM_CHECKED lm_status lm_continuation_add(lm_continuation *continuation, int32_t id, lm_error *err);
/* This adds what is held back. */
LM_CHECKED lm_status lm_continuation_finish(lm_continuation *continuation, lm_error *err);
void lm_continuation_free(lm_continuation *continuation);
