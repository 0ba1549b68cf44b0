/* This module tokenizes the planned files that are not finished, on several threads. The output does not depend on
 * their number. */
#pragma once

#include "tokenize/plan.h"

/* A failure is the first in the order of the plan. The files before it are finished; it leaves nothing itself. */
LM_CHECKED lm_status lm_tokenize_files(const lm_tokenize_work *work, lm_error *err);
