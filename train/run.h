/* A run is the sum of the parts below. Only the files of this folder see the whole: setup.c opens the parts in order,
 * loop.c drives them, and report.c describes them in the log. */
#pragma once

#include "train/checkpoint/checkpointer.h"
#include "train/records/wandb.h"
#include "train/run/data.h"
#include "train/run/evaluator.h"
#include "train/run/memory_meter.h"

/* A zeroed run is closed. The parts point to each other, so a run must not move. */
typedef struct {
    const lm_comm *comm;
    lm_train_options options;
    lm_device device;
    lm_start start;
    lm_train_data data;
    lm_trainer trainer;
    lm_evaluator evaluator;
    lm_lease lease;
    lm_checkpointer checkpointer;
    lm_metrics metrics;
    lm_clock clock;
    lm_memory_meter memory;
    lm_need need;          /* This is the planned memory of the fullest rank. */
    bool reports_to_wandb; /* All ranks know this, and rank 0 has the companion. */
    lm_wandb wandb;
} lm_run;

/* These three calls are collective, and give the same status on every rank. */

/* The options must have been parsed. Nothing but the lease is written until every input has been checked. `launched` is
 * the time, by lm_now, from which --wall_time counts. */
LM_CHECKED lm_status lm_run_setup(lm_run *run, double launched, lm_error *err);

/* This trains up to the last step, or returns LM_STOPPED. */
LM_CHECKED lm_status lm_run_loop(lm_run *run, lm_error *err);

/* This undoes the setup, however far it came, and frees the options. The job ends with `status`. */
void lm_run_teardown(lm_run *run, lm_status status);

/* This describes the run, and each setting that will not do what it seems to. */
void lm_report_setup(const lm_run *run);
/* The time that is left is estimated from `seconds_per_step`. */
void lm_report_step(const lm_run *run, const lm_step_metrics *metrics, double seconds_per_step);
void lm_report_stop(const lm_run *run, lm_clock_verdict verdict);
void lm_report_finish(const lm_run *run, bool was_finished);
