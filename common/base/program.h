/* What every program does first and last. */
#pragma once

#include "common/base/error.h"

/* Names it in the log, and makes a file size limit a write error, which is reported and cleaned up after. */
void lm_program_start(const char *name);

/* Reports the error, or a failure to write what is left of stdout, and gives the exit status. */
int lm_program_end(lm_status status, lm_error *err);
