/* This module finds where the inputs' documents lie, and goes through their lengths. */
#pragma once

#include "shard/inputs.h"

/* This checks the indexes' offsets, and finds the documents of bare files. Their offsets go to a scratch file
 * `beside`. A second call does nothing. */
LM_CHECKED lm_status lm_survey_documents(lm_shard_inputs *inputs, const char *beside, lm_error *err);

/* This logs how the survey divided the bare files, and which of the options had no effect. */
void lm_log_survey(const lm_shard_inputs *inputs);

typedef lm_status lm_length_visitor(void *context, int64_t tokens, int64_t text_bytes, lm_error *err);

/* This gives `visit` the lengths of a listing's documents in order. Those of bare files are in `found_offsets`. Reading
 * checks that the offsets rise, and `visit` may be NULL where that is all. */
LM_CHECKED lm_status lm_visit_lengths(const lm_listing *listing, const lm_scratch *found_offsets,
                                      lm_length_visitor *visit, void *context, lm_error *err);
