/* What lm-tokenize may replace: a token file that it made from the same input. The index records the input's path, so
 * the inputs of separate commands, such as en/train.json and de/train.json, do not overwrite each other's output. */
#pragma once

#include "common/formats/token_index.h"
#include "tokenize/plan.h"

/* This gives the origin's input_path. The output's folder must exist. */
lm_path lm_recorded_input_path(const lm_planned_file *file);

/* Whether the input has the bytes that the origin records. */
bool lm_input_is_unchanged(const lm_planned_file *file, const lm_token_origin *origin);

/* The index can be checked without the tokenizer. Only one thread may run meanwhile. */
LM_CHECKED lm_status lm_check_index_replaceable(const lm_planned_file *file, lm_error *err);

/* With work->overwrites, the token file of another input may be replaced too. */
LM_CHECKED lm_status lm_check_tokens_replaceable(const lm_planned_file *file, const lm_tokenize_work *work,
                                                 lm_error *err);
