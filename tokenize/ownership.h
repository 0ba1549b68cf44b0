/* Keeps the inputs of separate commands, such as en/train.json and de/train.json, from overwriting each other's output.
 * The input's path is an extended attribute of the .bin, so that the bytes of the outputs do not depend on it. A file
 * system without such attributes gives no protection. */
#pragma once

#include "tokenize/plan.h"

/* Refuses if the output was made from a file that is still there, and that differs from this input. */
LM_CHECKED lm_status lm_check_ownership(const lm_planned_file *file, lm_error *err);

/* After the output is published. */
void lm_claim_ownership(const lm_planned_file *file);
