/* A run's tokenizer, model config and data, checked against each other. Nothing here is collective. */
#pragma once

#include "train/run/run.h"

/* Once the start is found, and the corpus is open if there is any. */
LM_CHECKED lm_status lm_run_choose_model(lm_run *run, lm_model_config *config, lm_error *err);

/* Once the micro-batch is chosen: the loader, and the validation data. */
LM_CHECKED lm_status lm_run_open_data(lm_run *run, int64_t vocab_size, lm_error *err);

/* A bare .bin has no index to say what its highest id is, and the wrong vocabulary shows in its first rows. */
LM_CHECKED lm_status lm_run_try_first_batch(lm_run *run, lm_error *err);
