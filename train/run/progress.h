/* What a run says as it goes, and when it ends. */
#pragma once

#include "train/run/run.h"

/* Where this job's training began, for the time that is left. */
typedef struct {
    double started;
    int64_t updates_before;
} lm_pace;

lm_pace lm_pace_start(const lm_run *run);

/* Collective: the update's line in the metrics, and the progress bar. */
LM_CHECKED lm_status lm_report_update(lm_run *run, const lm_update_metrics *update, lm_pace pace, lm_error *err);

/* Collective. */
void lm_report_stop(lm_run *run);
void lm_report_finish(const lm_run *run, bool was_finished);
