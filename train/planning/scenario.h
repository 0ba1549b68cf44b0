/* The memory that a run would need, as it is or with other settings. Nothing here is collective or allocates a tensor.
 */
#pragma once

#include "train/run/run.h"

/* A run whose device is open or outlined and whose memory is not yet planned, with settings that replace its own. */
typedef struct {
    const lm_run *run;
    const lm_model_config *config;
    int64_t memory_bytes; /* as the device's, on every rank */
    int ranks;
    int64_t total_batch_size;
    int64_t batch_size; /* at most lm_rows_a_rank */
    lm_dtype dtype;
    lm_fitting fitting;
} lm_scenario;

static inline int64_t lm_rows_a_rank(const lm_scenario *scenario) {
    return lm_ceil_div(scenario->total_batch_size, scenario->ranks);
}

static inline bool lm_scenario_is_per_layer(const lm_scenario *scenario) {
    return lm_updates_per_layer(&scenario->fitting, scenario->run->optimizer.method);
}

/* One rank of a scenario, planned. It must not move. */
typedef struct {
    lm_comm comm;
    lm_run run;
} lm_trial;

/* Refuses what the run would. After success, call lm_trial_close. */
LM_CHECKED lm_status lm_trial_open(lm_trial *trial, const lm_scenario *scenario, int rank, lm_error *err);
void lm_trial_close(lm_trial *trial);

/* Of the fullest rank. */
LM_CHECKED lm_status lm_scenario_need(lm_need *need, const lm_scenario *scenario, lm_error *err);

/* The largest batch_size from `least` to `most` that fits on every rank; 0 if there is none, or if the run would be
 * refused. Under per-layer updates, total_batch_size follows it. */
int64_t lm_largest_batch(const lm_scenario *scenario, int64_t least, int64_t most);
