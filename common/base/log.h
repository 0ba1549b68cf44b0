/* This module logs and progress go to stderr. Results go to stdout and do not pass through here. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "common/base/error.h"

/* This names the program in every line. Ranks other than the first are silent. */
void lm_log_start(const char *program, bool silent);
bool lm_log_is_silent(void);
/* This ends this rank's silence, for when it fails alone. */
void lm_log_speak_up(void);

/* This leaves this text out of all later lines: a part of paths that means nothing to the reader. */
void lm_log_hide(const char *text);

/* A log entry is always one line: control characters in file names and in quoted input become '?'. */
void lm_log(const char *format, ...) LM_PRINTF(1);

/* Progress is a bar that is redrawn on a terminal, and in a job log a plain line at most every ten seconds. The first
 * call and the last (fraction >= 1) always show. */
void lm_progress(double fraction, const char *format, ...) LM_PRINTF(2);

/* This returns seconds on a monotonic clock. */
double lm_now(void);

/* These write numbers as people read them. */

typedef struct {
    char text[32];
} lm_short_text;

lm_short_text lm_count_text(double count);      /* 1.50M */
lm_short_text lm_bytes_text(double bytes);      /* 2.3 GiB */
lm_short_text lm_duration_text(double seconds); /* 1h02m */
