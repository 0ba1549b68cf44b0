/* A run list has every run that a study needs so far, and what became of each. Under --tune it grows as runs end. */
#pragma once

#include "sweep/folders.h"

typedef enum {
    LM_RUN_DUE,
    LM_RUN_FINISHED,
    LM_RUN_DIVERGED,
    /* Only the process that starts the runs knows these two. */
    LM_RUN_RUNNING,
    LM_RUN_FAILED,
} lm_run_state;

typedef struct {
    const lm_setting *setting;
    char *lr, *seed; /* Each is NULL unless it is swept. */
    char *folder;
    lm_run_state state;
    double perplexity; /* This is the final one. It is infinite if the run diverged, and NaN if it has none. */
} lm_sweep_run;

typedef struct {
    const lm_study *study;
    lm_settings settings;
    lm_folders folders;
    lm_sweep_run *items;
    int64_t count, capacity;
} lm_run_list;

/* This lists the study's runs, and reserves their folders. The list must be zeroed. */
LM_CHECKED lm_status lm_runs_open(lm_run_list *runs, const lm_study *study, lm_error *err);
void lm_runs_close(lm_run_list *runs);

/* This adds the runs that the tuning calls for by now. The earlier ones keep their index. */
LM_CHECKED lm_status lm_runs_extend(lm_run_list *runs, lm_error *err);

/* This sets the state and the perplexity from the run's folder. */
LM_CHECKED lm_status lm_runs_read_outcome(lm_sweep_run *run, lm_error *err);

/* This returns the run's options for pretrain.sh, which adds the site's. The caller releases them. */
json_t *lm_runs_words(const lm_sweep_run *run);

/* This logs how each tuning ended, once no run is due. It fails if a setting diverged at every learning rate. */
LM_CHECKED lm_status lm_runs_log_tunings(lm_run_list *runs, lm_error *err);
