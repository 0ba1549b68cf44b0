/* Reads the optimizer's state back. Each rank reads for itself, so neither call is collective. */
#pragma once

#include "train/step/optimizer.h"

/* Whether the checkpoint has every one of the optimizer's states, in its shape. Each rank looks at all shapes, held or
 * not, so that all give one answer. */
LM_CHECKED lm_status lm_optimizer_state_fits(bool *fits, const lm_optimizer *optimizer, const char *folder,
                                             lm_error *err);
/* Opens only the files of which this rank holds something. */
LM_CHECKED lm_status lm_restore_optimizer(lm_optimizer *optimizer, const char *folder, lm_error *err);
