/* This module knows the forms in which data sets write a question, and the prompts that EleutherAI's harness makes of
 * them. */
#pragma once

#include <jansson.h>

#include "common/base/buffers.h"
#include "common/base/error.h"

enum { LM_MAX_CHOICES = 1024 };

/* Both texts are valid UTF-8. The model reads the context, a space and the ending. */
typedef struct {
    lm_text context, ending;
} lm_choice_text;

/* A question's text starts zeroed, and is reused. */
typedef struct {
    const char *form; /* This is the form's name. */
    int count, label;
    lm_choice_text choices[LM_MAX_CHOICES];
} lm_question_text;

/* A test split's record has no answer, or an empty one, or -1. */
bool lm_has_answer(json_t *record);

/* With `verbatim`, nothing is added to the context or cleaned from any text. The message names no file or line. */
LM_CHECKED lm_status lm_question_from_json(lm_question_text *question, json_t *record, bool verbatim, lm_error *err);
void lm_question_text_free(lm_question_text *question);
