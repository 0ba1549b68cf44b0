/* What every program does first. */
#pragma once

/* Names it in the log, and makes a file size limit a write error, which is reported and cleaned up after. */
void lm_program_start(const char *name);
