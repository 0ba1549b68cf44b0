/* Where a run starts from: random weights, another model, or a checkpoint. */
#pragma once

#include "train/run/run.h"

/* Collective. Names a save_dir if there is none, sets run->start and opens run->source. A checkpoint in save_dir is
 * resumed, unless the command names other first weights than its run had. */
LM_CHECKED lm_status lm_start_find(lm_run *run, lm_error *err);

/* Once the tokenizer is known. */
LM_CHECKED lm_status lm_start_choose_config(lm_model_config *config, lm_run *run, lm_error *err);

/* Once the data is open: sets run->counts and run->last_update, and checks a resumed run's settings. */
LM_CHECKED lm_status lm_start_place(lm_run *run, const lm_linear_config *layers, lm_error *err);

/* Once the memory is there: the weights and the optimizer's state. */
LM_CHECKED lm_status lm_start_fill_tensors(lm_run *run, lm_error *err);
