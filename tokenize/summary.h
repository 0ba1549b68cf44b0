/* The end of a run: its result on stdout, and what the user should know of it in the log. */
#pragma once

#include "tokenize/plan.h"

/* `seconds` were spent on the files that were not finished. Refuses a run in which every input was skipped. */
LM_CHECKED lm_status lm_summarize(const lm_tokenize_work *work, const lm_inputs *inputs, lm_partition partition,
                                  double seconds, lm_error *err);
