/* This module trains a study's runs on this machine, one on each GPU, or else on shares of the cores. */
#pragma once

#include "sweep/runs.h"

/* This trains until no run is due. A run that fails holds up only its own tuning, and its error is returned at the end.
 * After INT, TERM or USR1 the runs save, and the result is LM_STOPPED. */
LM_CHECKED lm_status lm_local_train(lm_run_list *runs, lm_error *err);
