#pragma once

#include "train/run/run.h"

/* Trains up to the last update, or gives LM_STOPPED. */
LM_CHECKED lm_status lm_run_train(lm_run *run, lm_error *err);
