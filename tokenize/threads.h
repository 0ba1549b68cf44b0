/* These functions run work on several threads, of which the caller's is one. If the system grants fewer, those that
 * started do all the work. */
#pragma once

#include "tokenize/plan.h"

/* Progress waits this long, so that a refusal of bad input is normally the only line. */
enum { LM_SECONDS_BEFORE_PROGRESS = 2 };

void lm_run_threads(int threads, void *(*body)(void *), void *argument);

typedef lm_status lm_file_visitor(const lm_tokenize_work *work, lm_planned_file *file, lm_error *err);

/* This visits each planned file, and returns the failure of the first in the plan's order. `doing` words the progress,
 * and NULL shows none. */
LM_CHECKED lm_status lm_for_each_file(const lm_tokenize_work *work, lm_file_visitor *visit, const char *doing,
                                      lm_error *err);
