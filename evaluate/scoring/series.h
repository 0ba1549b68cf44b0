/* A series scores one model, or every checkpoint of a run, and prints a line of figures for each. */
#pragma once

#include "evaluate/loading.h"

typedef struct {
    const char *checkpoint, *tokenizer_path;
    bool all_checkpoints, json;
} lm_series_options;

extern const lm_option lm_series_option_table[];

/* Both functions of a task are collective, with the same status on all ranks. Each is given a model that has been
 * planned. */
typedef struct {
    void *context;
    /* This reads the data once, before the first `score`. */
    lm_status (*prepare)(void *context, lm_error *err);
    /* This gives an object of numbers. */
    lm_status (*score)(json_t **figures, void *context, lm_error *err);
} lm_series_task;

/* This collective runs the task on each model. In a run, a checkpoint that cannot be read or has diverged is logged and
 * the others are scored; the result is then a failure. */
LM_CHECKED lm_status lm_series_run(const lm_series_options *options, lm_series_task task, lm_loading *loading,
                                   const lm_comm *comm, lm_error *err);
