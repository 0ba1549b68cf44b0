/* Results go to stdout through this module. */
#pragma once

#include <stdint.h>

#include "common/base/json.h"

/* This prints a user's text. A terminal would obey its control characters, so there they become '?'. */
void lm_print_text(const uint8_t *text, int64_t bytes);

/* This prints as lm_print_text does, and adds a newline. */
void lm_print_line(const char *format, ...) LM_PRINTF(1);

/* This prints `value`, and releases it. */
void lm_print_json(json_t *value, size_t flags);

/* This checks that all results so far have reached stdout, which may be closed, or a file on a full disk. */
LM_CHECKED lm_status lm_flush_results(lm_error *err);

/* This checks as lm_flush_results does after the last result, and also waits for a network file system's verdict. */
LM_CHECKED lm_status lm_finish_results(lm_error *err);
