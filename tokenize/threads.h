/* The calling thread is one of them. If the system grants fewer, those that started do all the work. */
#pragma once

#include <stdint.h>

#include "common/base/error.h"

/* So that a refusal of bad input is normally the only line. */
enum { LM_SECONDS_BEFORE_PROGRESS = 2 };

void lm_run_threads(int threads, void *(*body)(void *), void *argument);

typedef lm_status lm_file_step(void *context, int64_t file, lm_error *err);

/* For each file below `count`. A failure is that of the lowest. `doing` words the progress; NULL shows none. */
LM_CHECKED lm_status lm_for_each_file(int threads, int64_t count, lm_file_step *step, void *context, const char *doing,
                                      lm_error *err);
