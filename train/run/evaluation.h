/* Scoring the validation data during a run. */
#pragma once

#include "train/run/run.h"

bool lm_evaluation_is_due(const lm_run *run);

/* Collective. One that gives way returns LM_STOPPED and leaves no line, and the resumed run makes it again. */
LM_CHECKED lm_status lm_run_evaluate(lm_run *run, lm_gives_way *gives_way, lm_error *err);

/* Collective, before this job's first update: --eval_at_begining, or the one that a stop has cut short. */
LM_CHECKED lm_status lm_run_evaluate_at_start(lm_run *run, lm_error *err);
