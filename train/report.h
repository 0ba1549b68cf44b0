/* The report is what the log says about a run: before its first step, as it goes, and when the job ends. */
#pragma once

#include "train/run.h"

/* Describes the run, and each setting that will not do what it seems to. `need` is the fullest rank's memory. */
void lm_report_setup(const lm_run *run, const lm_need *need);

/* The job's training began at this time and step, from which the time that is left is estimated. */
typedef struct {
    double started;
    int64_t steps_before;
} lm_pace;

void lm_report_step(const lm_run *run, const lm_step_metrics *metrics, lm_pace pace);
void lm_report_stop(const lm_run *run, lm_clock_verdict verdict);
void lm_report_finish(const lm_run *run, bool was_finished);
