/* What earlier runs left in the output folder. An output is finished if its index names these settings and the
 * checksums of the input and the tokens as they are now. No time stamp counts, so copies of both stay finished. */
#pragma once

#include "tokenize/plan.h"

uint64_t lm_settings_hash(const lm_tokenize_work *work, lm_input_form form);

/* Marks the plan's files that are finished, with their counts, and those that replace an output. Refuses if one that
 * is to be made may not replace what has its name. With work->overwrites none counts as finished. */
LM_CHECKED lm_status lm_examine_earlier_outputs(const lm_tokenize_work *work, lm_error *err);

/* Removes the temporary files that killed runs left of the plan's outputs. */
void lm_remove_leftovers(const lm_tokenize_plan *plan);
