/* A temporary file with no name, so that no kind of end leaves it behind. */
#pragma once

#include "common/base/output.h"

/* Two views of one descriptor. Zeroed means closed. */
typedef struct {
    lm_output out;
    lm_input in;
} lm_scratch;

/* In the folder of the output `beside`, among whose temporary files it counts for the moment that it has a name. */
LM_CHECKED lm_status lm_scratch_open(lm_scratch *scratch, const char *beside, lm_error *err);
void lm_scratch_close(lm_scratch *scratch);
