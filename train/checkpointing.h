/* Moves a run's tensors to and from a checkpoint. */
#pragma once

#include "train/run.h"

/* Collective. The ranks share out the files, and the folder gets its name once all are safe on disk. */
LM_CHECKED lm_status lm_save_checkpoint(lm_run *run, lm_error *err);

/* Whether the checkpoint has every one of the optimizer's states, in its shape. */
LM_CHECKED lm_status lm_optimizer_state_fits(bool *fits, const lm_optimizer *optimizer, const char *folder,
                                             lm_error *err);
LM_CHECKED lm_status lm_restore_optimizer(lm_optimizer *optimizer, const char *folder, lm_error *err);
