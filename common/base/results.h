/* Results on stdout that hold users' text. A terminal would obey its control characters, so there they become '?'. */
#pragma once

#include <stdint.h>

#include "common/base/error.h"

void lm_print_text(const uint8_t *text, int64_t bytes);

/* Adds the newline. */
void lm_print_line(const char *format, ...) LM_PRINTF(1);
