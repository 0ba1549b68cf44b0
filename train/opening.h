/* The order in which a run's parts are opened. */
#pragma once

#include "train/run/run.h"

/* After the options are parsed. Nothing but the claim is written until every input has been checked. */
LM_CHECKED lm_status lm_run_open(lm_run *run, lm_error *err);
void lm_run_close(lm_run *run);
