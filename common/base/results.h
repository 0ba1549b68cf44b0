/* Results, on stdout. */
#pragma once

#include <stdint.h>

#include "common/base/json.h"

/* For users' text. A terminal would obey its control characters, so there they become '?'. */
void lm_print_text(const uint8_t *text, int64_t bytes);

/* The same, and a newline. */
void lm_print_line(const char *format, ...) LM_PRINTF(1);

/* Takes over `value`. */
void lm_print_json(json_t *value, size_t flags);

/* Checks that the results reached stdout, which may be a file on a full disk. */
LM_CHECKED lm_status lm_flush_results(lm_error *err);
