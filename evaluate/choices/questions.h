/* A file of multiple-choice questions, as requests: one for each choice, whose targets are the ending's tokens. */
#pragma once

#include "evaluate/loading.h"
#include "evaluate/scoring/requests.h"

enum { LM_MAX_QUESTION_BYTES = 1 << 20 };

typedef struct {
    int64_t line;
    int64_t first; /* of its choices */
    int32_t count, label;
} lm_question;

/* Of an ending, without the space before it. */
typedef struct {
    int32_t characters, bytes;
} lm_ending_size;

/* Zeroed means empty. */
typedef struct {
    lm_question *items;
    int64_t count, capacity;
    lm_eval_requests choices;
    lm_ending_size *sizes; /* [choices.count] */
    int64_t size_capacity;

    /* On the first rank. */
    const char *form;  /* of the first question */
    int64_t shortened; /* choices whose context lost its start */
} lm_questions;

typedef struct {
    const char *path;
    int64_t max_questions, max_length;
    bool verbatim;
} lm_question_reading;

/* Collective, with the same status on all ranks. Needs the loading's tokenizer. The caller frees them in any case. */
LM_CHECKED lm_status lm_questions_read(lm_questions *questions, const lm_question_reading *reading,
                                       const lm_loading *loading, lm_error *err);
void lm_questions_free(lm_questions *questions);
