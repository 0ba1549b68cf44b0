/* The names in a run's record, which lm-train writes, and lm-eval compare and lm-convert read.
 * docs/train.md describes the files. */
#pragma once

#include "common/base/json.h"

#define LM_SETTINGS_FILE "settings.json"
#define LM_METRICS_FILE "metrics.jsonl"
#define LM_SAMPLES_FILE "samples.jsonl"

enum { LM_SETTINGS_VERSION = 1 };

/* Every settings.json has these members. A checkpoint's settings have the first one too. */
#define LM_DATA_HASH_KEY "data_hash"
#define LM_VAL_DATA_HASH_KEY "val_data_hash"
#define LM_TOKENIZER_HASH_KEY "tokenizer_hash"
#define LM_PARAMETERS_KEY "parameters"
#define LM_TRAINED_KEY "trainable_parameters"
#define LM_LAST_UPDATE_KEY "last_update"
#define LM_HARDWARE_KEY "hardware" /* [{"from_update", "ranks", "device"}], with an entry for each change */

/* The first release did not write these members. */
#define LM_MODEL_KEY "model"   /* This is lm_model_config_identity. */
#define LM_SOURCE_KEY "source" /* This object identifies the first weights, unless they were random. */
/* This lists the options whose values are not those that a run had before the option existed. */
#define LM_CHANGED_OPTIONS_KEY "changed_options"
/* This member of settings.json and of a checkpoint's settings is absent in the first release, whose version is 1. */
#define LM_DEFAULTS_VERSION_KEY "defaults_version"

/* Members of the source. */
#define LM_WEIGHTS_HASH_KEY "weights_hash"
#define LM_CONTINUED_KEY "continued" /* The run took over the step and the optimizer's state too. */
#define LM_SOURCE_RUNS_KEY "runs"    /* These are the runs that the weights came through, the latest first. */

/* Reads the settings.json beside a checkpoint whose own settings are `shaping`. *settings is NULL if that file is
 * missing or damaged, or if it is another run's, as it is when the checkpoint was copied there. */
LM_CHECKED lm_status lm_run_record_of_checkpoint(json_t **settings, const char *checkpoint, json_t *shaping,
                                                 lm_error *err);
