/* --num_training_steps, --max_train_tokens and --max_epochs together give the length of a run. */
#pragma once

#include "train/options/options.h"

/* Where a replayed run took its length from tokens or epochs, this puts that option back in place of the steps. */
LM_CHECKED lm_status lm_length_restate(lm_command *command, lm_error *err);

/* This returns whether the schedule's length follows from --max_epochs, and so is unknown until the data is open. */
bool lm_length_is_in_epochs(const lm_command *command);

/* This resolves the schedule's length, and gives the run's last step, which --max_epochs may put before the schedule's
 * end. An option that set the length is then folded into num_training_steps, and is named in options->length_from. */
LM_CHECKED lm_status lm_length_resolve(lm_train_options *options, int64_t *last_step, int64_t epoch_sequences,
                                       lm_progress_counts start, lm_error *err);

/* If `name` is num_training_steps and another option set it, this returns " (from --OPTION)", and otherwise "". */
const char *lm_length_cause(const lm_command *command, const char *name);

/* This adds to a run's settings what lm_length_restate reads. */
void lm_length_record(json_t *settings, const lm_train_options *options);

void lm_length_log_notices(const lm_train_options *options, int64_t last_step);
