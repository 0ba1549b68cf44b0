/* A run's history is the lines of metrics that led to its weights: those of the run that it continued, up to the step
 * where it branched, and so on back, and then its own. */
#pragma once

#include "common/formats/run_record.h"

/* lm-train copies the earlier runs' lines here when a run begins, so those runs may then be moved or deleted. */
#define LM_PARENT_METRICS_FILE "parent_metrics.jsonl"

/* Every evaluation that `take` gets has the label of its validation data. Damaged lines are passed over. */
typedef struct {
    lm_status (*take)(void *context, json_t *line, int64_t step, bool is_inherited, lm_error *err);
    void *context;
} lm_history_reader;

/* This reads the history of the run in `save_dir`, whose settings.json is `settings`, up to and with `last_step`. */
LM_CHECKED lm_status lm_history_read(lm_history_reader reader, const char *save_dir, const json_t *settings,
                                     int64_t last_step, lm_error *err);
/* This reads the history up to a checkpoint, as lines that are all inherited. There are none if the checkpoint has left
 * its run's save_dir. */
LM_CHECKED lm_status lm_history_read_to_checkpoint(lm_history_reader reader, const char *checkpoint, lm_error *err);

/* The first release recorded only the path of --continue_from. This returns the checkpoint of `step` that the path
 * still leads to, or an empty path. */
lm_path lm_history_find_parent(const char *save_dir, const json_t *options, int64_t step);
