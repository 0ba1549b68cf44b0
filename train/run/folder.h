/* A run's save_dir: claiming it, and putting it in order. */
#pragma once

#include "train/run/run.h"

/* Collective. Before the start is found, so that no other job can add or delete a checkpoint afterwards. */
LM_CHECKED lm_status lm_claim_existing_save_dir(lm_run *run, lm_error *err);

/* Collective, once every input is checked. Makes and claims a new save_dir, or clears away what killed jobs left in an
 * old one. Then writes the settings and opens the metrics. */
LM_CHECKED lm_status lm_open_save_dir(lm_run *run, lm_error *err);
