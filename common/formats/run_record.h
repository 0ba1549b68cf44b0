/* A run's record is its settings, metrics and samples. lm-train writes it, and lm-eval compare and lm-convert read it
 * through this module. docs/formats.md and docs/metrics.md describe the files. */
#pragma once

#include "common/base/json.h"
#include "common/base/paths.h"

#define LM_SETTINGS_FILE "settings.json"
#define LM_METRICS_FILE "metrics.jsonl"
#define LM_SAMPLES_FILE "samples.jsonl"

/* lm-sweep puts this file in a run's folder. Its members name the study's method, and that with its varied values. */
#define LM_SWEEP_FILE "sweep.json"
#define LM_SWEEP_METHOD_KEY "method"
#define LM_SWEEP_SETTING_KEY "setting"
/* A sweep may carry on with other values of these options, besides the incidental ones. */
#define LM_PLACEMENT_OPTIONS "device threads device_memory"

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
#define LM_MODEL_KEY "model"                   /* This is lm_model_config_identity. */
#define LM_SOURCE_KEY "source"                 /* This object identifies the first weights, unless they were random. */
#define LM_VAL_SET_HASHES_KEY "val_set_hashes" /* This maps each named validation set, if any, to its hash. */
/* This lists each extension in place, if any: its "update_step", and the values that the options of length had. */
#define LM_EXTENSIONS_KEY "extensions"
/* This lists the options whose values are not those that a run had before the option existed. */
#define LM_CHANGED_OPTIONS_KEY "changed_options"
/* This member of settings.json and of a checkpoint's settings is absent in the first release, whose version is 1. */
#define LM_DEFAULTS_VERSION_KEY "defaults_version"
/* This names the option that is the optimizer's main learning rate. In the first release, only Muon's was not "lr". */
#define LM_MAIN_LR_KEY "main_lr"
/* This is the size of the optimizer's state for the whole model, without padding. */
#define LM_OPTIMIZER_BYTES_KEY "optimizer_state_bytes"
/* Only a run whose last job ended on a loss or a gradient that was not finite has this. It is the number of steps done.
 */
#define LM_DIVERGED_KEY "diverged_after"

/* These are members of the source. */
#define LM_WEIGHTS_HASH_KEY "weights_hash"
#define LM_CONTINUED_KEY "continued" /* The run took over the step and the optimizer's state too. */
#define LM_SOURCE_RUNS_KEY "runs"    /* These are the runs that the weights came through, the latest first. */

/* An incidental option of lm-train changes no figure of a run, or counts by the content that it leads to. */
bool lm_option_is_incidental(const char *name);

/* This reads the settings.json beside a checkpoint whose own settings are `shaping`. *settings is NULL if that file is
 * missing or damaged, or if it is another run's, as it is when the checkpoint was copied there. */
LM_CHECKED lm_status lm_run_record_of_checkpoint(json_t **settings, const char *checkpoint, json_t *shaping,
                                                 lm_error *err);

/* This returns whether a settings.json, which may be NULL, has this data among its validation sets. */
bool lm_run_record_validates_on(const json_t *settings, uint64_t data_hash);

/* A line reader goes through a run's metrics.jsonl or samples.jsonl, which may still be growing. */

typedef struct {
    bool (*take)(void *context, json_t *line, int64_t step); /* It returns false if the line is damaged. */
    void *context;
    const char *only_with; /* If it is set, lines without this text are passed over, unparsed. */

    int64_t damaged_lines, first_damaged_line;
} lm_line_reader;

/* A missing file has no lines. */
LM_CHECKED lm_status lm_record_lines_read(lm_line_reader *reader, const char *path, lm_error *err);

/* A resume may change the validation data, so each evaluation in metrics.jsonl has a label that names its own. */

#define LM_PERPLEXITY_KEY "eval_perplexity"
#define LM_EVAL_TOKENS_KEY "eval_tokens"
/* The last step's evaluation in the pad layout has what lm-eval --legacy_rows gives for the run's global batch. */
#define LM_LEGACY_PERPLEXITY_KEY "legacy_perplexity"

/* This returns a named validation set's KEY/NAME, or for an empty name the key itself. */
lm_path lm_key_of_set(const char *key, const char *name);

/* Two scores can be compared only if all of these are equal. What is not known is empty or 0. */
typedef struct {
    char data_hash[17], layout[16];
    int64_t max_length, targets;
} lm_validation;

bool lm_same_validation(const lm_validation *a, const lm_validation *b);
/* This returns whether an evaluation's line, which may be NULL, has scored this data under this name. */
bool lm_line_has_set(const json_t *line, const char *name, const lm_validation *validation);
/* This returns the members that label a line: "val_data_hash", "layout" and "max_length". */
json_t *lm_validation_label(const lm_validation *validation);
/* This returns the validation that the last job's settings.json asks for. It does not tell the number of targets. */
lm_validation lm_planned_validation(const json_t *settings);

typedef struct {
    int64_t step;
    double perplexity;
    lm_validation validation;
    bool is_labelled;         /* The first release wrote no label, so its lines take theirs from settings.json. */
    double legacy_perplexity; /* This is 0 unless the line has it. */
} lm_evaluation;

/* This returns false unless the line has a perplexity above zero. `settings` is the run's settings.json, or NULL. */
bool lm_evaluation_in_line(lm_evaluation *found, const json_t *line, int64_t step, const json_t *settings);

/* This returns the label of the run's unlabelled lines, or JSON null if it has none. A job that replaces settings.json
 * stores this under LM_UNLABELLED_KEY. The caller releases it. */
json_t *lm_label_of_unlabelled(const json_t *settings);
#define LM_UNLABELLED_KEY "unlabelled_evaluations"

/* This lists the runs that a checkpoint's weights came through, as docs/formats.md describes under "source". The first
 * is the run that saved it, whose lm_model_config_identity is `model`. *runs is NULL if the checkpoint has no state, or
 * if it is not known how its run began. The caller releases it. */
LM_CHECKED lm_status lm_source_runs_read(json_t **runs, const char *checkpoint, json_t *model, lm_error *err);
