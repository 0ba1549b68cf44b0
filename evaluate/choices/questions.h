/* This module reads a file of multiple-choice questions, as requests: one for each choice, whose targets are the
 * ending's tokens. */
#pragma once

#include "evaluate/scoring/scorer.h"

enum { LM_MAX_QUESTION_BYTES = 1 << 20 };

typedef struct {
    int64_t line;
    int64_t first; /* Its choices start at this request. */
    int32_t count, label;
} lm_question;

/* This is the size of an ending, without the space before it. */
typedef struct {
    int32_t characters, bytes;
} lm_ending_size;

/* A zeroed list is empty. */
typedef struct {
    lm_question *items;
    int64_t count, capacity;
    lm_eval_requests choices;
    lm_ending_size *sizes; /* [choices.count] */
    int64_t size_capacity;

    /* Only the first rank has these two. */
    const char *form;  /* This names the form of the first question. */
    int64_t shortened; /* This many choices have lost the start of their context. */
} lm_questions;

typedef struct {
    const char *path;
    int64_t max_questions, max_length;
    bool verbatim;
} lm_question_reading;

/* This collective, with one status on all ranks, needs the loading's tokenizer. The caller frees the questions in any
 * case. */
LM_CHECKED lm_status lm_questions_read(lm_questions *questions, const lm_question_reading *reading,
                                       const lm_loading *loading, lm_error *err);
void lm_questions_free(lm_questions *questions);
