/* A job may have another schedule than the checkpoint that it starts from. A resumed run is extended in place if a run
 * of the new length would have taken the same steps so far. A continued run may take any schedule. `saved` is the
 * checkpoint's state throughout, and the options' schedule must have its length and its origin. */
#pragma once

#include "common/formats/checkpoint.h"
#include "train/options/options.h"

/* This returns whether the options ask for more steps than the checkpoint's did. */
bool lm_extension_is_asked(const lm_training_state *saved, const lm_train_options *options);

/* This returns whether an extension may change this option, as long as lm_extension_check passes. */
bool lm_extension_may_change(const char *name);

/* This refuses an extension under which a step of the checkpoint in `folder` would have been another. */
LM_CHECKED lm_status lm_extension_check(const lm_training_state *saved, const lm_train_options *options,
                                        const char *folder, lm_error *err);

/* This adds a resumed run's former lengths to its settings.json. `earlier` is the last job's, or NULL. */
void lm_extension_record(json_t *settings, const json_t *earlier, const lm_training_state *saved,
                         const lm_train_options *options);

/* This returns whether `earlier` records an extension of this checkpoint, and the options ask for none. */
bool lm_extension_is_withdrawn(const json_t *earlier, const lm_training_state *saved, const lm_train_options *options);

/* This logs both learning rates, if a continued run's first does not follow from the checkpoint's last. */
void lm_extension_log_jump(const lm_training_state *saved, const lm_train_options *options);
