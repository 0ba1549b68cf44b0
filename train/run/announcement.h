/* What the log says before the first update: the run, and each setting that will not do what it seems to. */
#pragma once

#include "train/run/run.h"

void lm_run_announce(const lm_run *run);
