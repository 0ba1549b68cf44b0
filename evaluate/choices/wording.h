/* These edits of valid UTF-8 agree with Python's, which the harness's prompts are made with. */
#pragma once

#include "common/base/buffers.h"

/* These two act as str.rstrip and str.strip do. */
lm_span lm_without_end_space(lm_span text);
lm_span lm_without_outer_space(lm_span text);

/* This acts as str.capitalize does, for characters whose other case is one character. */
void lm_append_capitalized(lm_text *out, lm_span text);

/* HellaSwag's WikiHow texts have marks such as [header]. " [title]" becomes ". ", other marks go, and then each pair
 * of spaces becomes one. */
void lm_remove_wikihow_marks(lm_text *text);

int64_t lm_count_characters(lm_span text);
