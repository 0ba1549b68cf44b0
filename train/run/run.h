/* Everything that a training run holds. Calls on a run are collective, and give the same status on every rank. */
#pragma once

#include "common/data/coverage.h"
#include "common/formats/save_dir.h"
#include "common/model/scoring.h"
#include "train/checkpoint/clock.h"
#include "train/layers/cycles.h"
#include "train/options/options.h"
#include "train/parallel/feed.h"
#include "train/parallel/parallel.h"
#include "train/records/metrics.h"
#include "train/run/samples.h"

typedef enum {
    LM_START_RANDOM,
    LM_START_WEIGHTS,   /* --init_from, or --continue_from a folder that has weights only */
    LM_START_CONTINUED, /* from another run's checkpoint */
    LM_START_RESUMED,   /* from a checkpoint in save_dir */
} lm_start;

/* What a command gives as the first weights. Both members are NULL for random ones. */
typedef struct {
    const char *option; /* "init_from" or "continue_from" */
    const char *path;
} lm_named_source;

static inline lm_named_source lm_named_source_of(const char *init_from, const char *continue_from) {
    if (init_from) return (lm_named_source){"init_from", init_from};
    return (lm_named_source){continue_from ? "continue_from" : NULL, continue_from};
}

/* The sizes that a resumed run's last job chose. Each is 0 where there is none to keep. */
typedef struct {
    int64_t batch_size, optimizer_batch_memory;
} lm_earlier_sizes;

/* Zeroed, with `ranks` set, means closed. */
typedef struct lm_run {
    const lm_comm *comm;
    double launched; /* by lm_now */
    lm_command command;
    lm_train_options options;
    lm_path new_save_dir; /* if the options name none */
    lm_device device;

    lm_corpus corpus;
    lm_loader loader;
    lm_feed feed;
    lm_scoring_data validation;
    bool layout_is_named; /* by an option, or by the run that is resumed */
    lm_coverage coverage, validation_coverage;
    lm_tokenizer_files named_tokenizer;  /* the data's or --tokenizer_path's, with all settings */
    const lm_tokenizer_files *tokenizer; /* the one that checkpoints carry; it may be absent */

    lm_start start;
    lm_named_source named_source;
    bool was_in_save_dir;    /* resumed, or continued there by --reset_schedule */
    lm_model_source source;  /* unless the start is random */
    json_t *source_identity; /* The first rank has the source's hash and step here. */
    lm_training_state saved; /* the source's, if the run is continued or resumed */
    lm_earlier_sizes earlier;
    lm_need need;          /* of the fullest rank */
    bool chose_batch_size; /* it was auto */
    lm_plan plan;
    lm_model model;
    lm_pass pass;
    lm_optimizer optimizer;
    lm_cycles cycles;
    lm_parallel parallel;
    bool state_is_new; /* the run is continued, but under another method */

    lm_progress_counts counts;
    lm_loss_scale loss_scale;
    int64_t last_update;
    int64_t saved_update; /* the newest that save_dir has, or that the run started from */
    lm_step_list kept_checkpoints;
    lm_clock clock;
    lm_claim claim;
    lm_metrics metrics;
    lm_samples samples;
} lm_run;

static inline bool lm_run_is_finished(const lm_run *run) {
    return run->counts.step >= run->last_update;
}
