/* lm-train --plan: what a run would take, without its data or its device. */
#pragma once

#include "train/planning/advice.h"

typedef struct {
    lm_scenario scenario;
    int64_t parameters, trained_parameters;
    lm_need need;
    int64_t micro_batches;      /* in an update, if every row is full */
    int64_t largest_batch_size; /* 0 if none fits */
    lm_advice advice;           /* if the scenario does not fit */
    int64_t bytes_sent, bytes_sent_at_refresh;
    int64_t checkpoint_bytes;
} lm_forecast;

static inline bool lm_forecast_has_limit(const lm_forecast *forecast) {
    return forecast->scenario.memory_bytes < LM_UNKNOWN_MEMORY;
}

/* Collective, after the options are parsed. The first rank prints. */
LM_CHECKED lm_status lm_run_forecast(lm_run *run, lm_error *err);
