/* A stored run keeps the values that it began with.
 *
 * The defaults and the stock recipes have a version, which a checkpoint records. The command that resumes a run is read
 * with the defaults and recipes of that run's version. It therefore means what it meant at first, and any change to it
 * is refused as it was then. docs/contributing.md says how to change a default. */
#pragma once

#include "common/formats/run_record.h"
#include "kernels/comm.h"
#include "train/options/recipe.h"

enum { LM_DEFAULTS_VERSION = 2 };

/* This collective call gives the version of the run in save_dir, or LM_DEFAULTS_VERSION if save_dir is NULL or holds no
 * run. */
int lm_former_defaults_version(const char *save_dir, const lm_comm *comm);

/* This puts back the defaults and the stock recipe's values of `version`. What the user stated stays as it is. */
LM_CHECKED lm_status lm_former_defaults_restore(lm_command *command, const lm_recipe *recipe, int version,
                                                lm_error *err);

/* This adds the options that are newer than a checkpoint to its settings, each with the default of the run's version.
 * It fails if the checkpoint is not of the version that the command was read with. */
LM_CHECKED lm_status lm_former_defaults_complete(json_t *settings, const lm_command *command, int version,
                                                 const char *folder, lm_error *err);

/* This returns the names of the saved options whose values are not version 1's defaults. A run that is older than an
 * option had that default, so lm-eval compare learns from this which newer runs are like it. */
json_t *lm_former_defaults_changed_options(const lm_command *command);
