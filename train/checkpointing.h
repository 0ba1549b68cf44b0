/* Saves a run. */
#pragma once

#include "train/run.h"

/* Collective. The ranks share out the files, and the folder gets its name once all are safe on disk. */
LM_CHECKED lm_status lm_save_checkpoint(lm_run *run, lm_error *err);
