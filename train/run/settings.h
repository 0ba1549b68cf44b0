/* settings.json records a run's resolved options, its provenance and its hardware, and --config replays it. Only rank 0
 * calls these functions. */
#pragma once

#include "train/run/data.h"

/* This refuses a settings.json in save_dir that is not the record of a run in that folder. */
LM_CHECKED lm_status lm_settings_check_replaceable(const char *save_dir, const lm_start *start, lm_error *err);

/* This refuses to move a run from GPUs to the CPU, unless --device cpu asks for it. */
LM_CHECKED lm_status lm_settings_check_device(const lm_train_options *options, lm_error *err);

/* This writes the settings in `folder`, which is save_dir by way of the lease. A finished run keeps those that it ended
 * with. */
LM_CHECKED lm_status lm_settings_save(const char *folder, const lm_trainer *trainer, const lm_start *start,
                                      const lm_train_data *data, lm_error *err);

/* This adds to the settings in `folder` that the run has diverged. A job that trains on writes them without it. */
LM_CHECKED lm_status lm_settings_mark_diverged(const char *folder, int64_t step, lm_error *err);
