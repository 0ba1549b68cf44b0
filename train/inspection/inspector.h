/* The inspector looks at the gradients and the weights of some steps, for tensors.jsonl and the gradient files. It
 * writes only to memory of its own, so no bit of the training depends on it. Every call is collective, and does nothing
 * in a step that is not inspected.
 *
 *     lm_inspector_begin_step;  lm_inspector_see_gradients for each unit;
 *     lm_inspector_before_update and _after_update around each optimizer step;  lm_inspector_end_step;
 *     lm_inspector_publish */
#pragma once

#include "train/inspection/spectra.h"
#include "train/step/method_log.h"

typedef struct {
    int64_t log_tensors_every, log_spectra_every, save_gradients_every;
    bool copies_to_host; /* This is no option. The planning sets it where a GPU cannot hold the weights' copy. */
} lm_inspection_options;

static inline bool lm_inspection_logs_tensors(lm_inspection_options options) {
    return options.log_tensors_every > 0 || options.log_spectra_every > 0;
}

extern const lm_option lm_inspection_option_table[];

/* Only rank 0 has these, and only in a step that logs its tensors. */
typedef struct {
    json_t *lines; /* This array has the step's lines of tensors.jsonl. */
    json_t *means; /* This maps each name that the method has logged to its mean over the tensors. */
} lm_inspection;

typedef struct {
    float *values; /* These are allocated only around the update. */
    double update_squares;
} lm_host_copy;

/* A zeroed inspector inspects nothing. A planned one must not move. */
typedef struct {
    lm_inspection_options options;
    const lm_shards *shards;
    lm_path gradients_folder;
    lm_tensor *copies; /* Each parameter has one: its fp32 weight before the update, and then its change. */
    lm_arena copy_arena;
    lm_host_copy *host_copies; /* These replace `copies` under options.copies_to_host. */
    lm_tensor norms;           /* [1, 3 * parameters], fp32 */
    lm_summary_job *jobs;      /* This can hold a job for each parameter. */
    lm_method_log method_log;
    lm_spectra spectra;

    /* The remaining members describe the present step. */
    int64_t step;
    double loss_scale;
    bool logs_tensors, logs_spectra;
    bool awaits_gradients; /* The next passes must compute the whole gradient of all that can have one. */
    lm_step_file gradient_file;
    lm_inspection result;
    lm_status status; /* A failure waits here until the step has been recorded. */
    lm_error error;
} lm_inspector;

/* This is not collective, and must be the last to add to the plan's transient arena. */
void lm_inspector_plan(lm_inspector *inspector, lm_inspection_options options, const lm_shards *shards, lm_plan *plan);
void lm_inspector_free(lm_inspector *inspector);
/* This is not collective. It refuses now what would otherwise end the run in its first inspected step. */
LM_CHECKED lm_status lm_inspector_check(const lm_inspector *inspector, const char *save_dir, lm_error *err);

/* Only rank 0 calls this, with or without the options. `folder` is the lease's, and `resumed_step` is negative in a new
 * run. */
LM_CHECKED lm_status lm_inspector_rewind_files(const char *folder, int64_t resumed_step, lm_error *err);
/* This comes after that, while the model has the training weights of `step`. */
LM_CHECKED lm_status lm_inspector_open(lm_inspector *inspector, const char *folder, int64_t step, lm_error *err);

/* This gives the step its log, if one is due. */
void lm_inspector_begin_step(lm_inspector *inspector, lm_step *step, double loss_scale);
/* The unit's gradients must be complete and reduced. The units come from the last to the first. This call and the next
 * three may overwrite the plan's transient arena. */
void lm_inspector_see_gradients(lm_inspector *inspector, const lm_unit *unit);
void lm_inspector_before_update(lm_inspector *inspector, lm_interval units);
void lm_inspector_after_update(lm_inspector *inspector, lm_interval units);
/* The result lasts until the next step begins. */
lm_inspection lm_inspector_end_step(lm_inspector *inspector);
/* This gives the step's gradient file its name, and returns this rank's first failure in the step. */
LM_CHECKED lm_status lm_inspector_publish(lm_inspector *inspector, lm_error *err);
