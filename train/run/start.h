/* A job starts from random weights, from another model, or from a checkpoint. The functions are declared in the order
 * in which a job calls them. */
#pragma once

#include "train/run/trainer.h"

typedef enum {
    LM_START_RANDOM,
    LM_START_WEIGHTS,   /* The job has --init_from, or --continue_from a folder that has weights only. */
    LM_START_CONTINUED, /* The job continues from another run's checkpoint. */
    LM_START_RESUMED,   /* The job resumes from a checkpoint in save_dir. */
} lm_start_kind;

/* This is what a command gives as the first weights. Both members are NULL for random weights. */
typedef struct {
    const char *option; /* The option is "init_from" or "continue_from". */
    const char *path;
} lm_named_source;

/* A zeroed start is closed. */
typedef struct {
    lm_start_kind kind;
    lm_named_source named;
    lm_model_source source;  /* The source is open unless the start is random. */
    json_t *source_identity; /* On rank 0, provenance.c keeps the source's hash, step and earlier runs here. */
    lm_training_state saved; /* A continued or resumed job has the source's state here. */
    bool is_in_save_dir;     /* The job resumes, or --reset_schedule continues the run there on new data. */
    json_t *last_settings;   /* This is the settings.json of the last job there, or NULL if it is missing or damaged. */
    lm_path new_save_dir;    /* This is empty unless the options name no save_dir. */
    bool has_new_optimizer;  /* The run is continued, but its optimizer state is another method's. */
} lm_start;

lm_named_source lm_start_named_source(const char *init_from, const char *continue_from);

/* The call is collective. It names a save_dir if there is none, decides the kind of start, and opens the source. */
LM_CHECKED lm_status lm_start_find(lm_start *start, lm_train_options *options, const lm_comm *comm, lm_error *err);

/* This returns whether a resumed job repeats the hub name that the last job gave for this option. The checkpoint then
 * has what the name stood for, and the cache may have moved on or be gone. */
bool lm_start_repeats_hub_name(const lm_start *start, const char *option, const char *value);

/* This returns whether the checkpoint that the job starts from was trained on this corpus. */
bool lm_start_has_same_data(const lm_start *start, const lm_corpus *corpus);

LM_CHECKED lm_status lm_start_choose_config(lm_model_config *config, const lm_start *start, lm_train_options *options,
                                            const lm_tokenizer_files *tokenizer, lm_error *err);

/* This sets the trainer's counts, loss scale and last step, and the schedule's origin. It refuses, by name, an option
 * of a resumed run that differs from the checkpoint's, except in an extension that changes no step so far. */
LM_CHECKED lm_status lm_start_set_progress(lm_trainer *trainer, lm_start *start, lm_train_options *options,
                                           const lm_corpus *corpus, int64_t epoch_sequences,
                                           const lm_tokenizer_files *tokenizer, const lm_linear_config *linear,
                                           lm_error *err);

/* This initialises or loads the weights and the optimizer's state, once the trainer's plan is committed. */
LM_CHECKED lm_status lm_start_load_tensors(lm_trainer *trainer, lm_start *start, lm_error *err);

void lm_start_close(lm_start *start);
