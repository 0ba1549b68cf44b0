/* save_dir/tensorboard/ has an event file for each job that added to the run.
 *
 * A resumed job cuts the steps that will run again off the older files, for readers that take every record. Its own
 * file opens with a restart marker, for a TensorBoard that has read those steps already. Events only repeat the other
 * records, so a failure costs a warning and the rest of this job's events, not the run. */
#pragma once

#include "train/records/journal.h"

/* A zeroed writer is closed. */
typedef struct {
    lm_journal file;
    int64_t first_step;
    json_t *settings; /* The settings are kept until the first event, which makes the file. */
} lm_tensorboard;

/* These do for the event files what lm_metrics_replace_by_copy and lm_metrics_open do for the other records. */
void lm_tensorboard_replace_by_copy(const lm_lease *lease);
void lm_tensorboard_open(lm_tensorboard *events, const lm_lease *lease, int64_t resumed_step, json_t *settings);

/* This adds a scalar for each key of a line of metrics.jsonl. */
void lm_tensorboard_add_scalars(lm_tensorboard *events, json_t *line);
/* TensorBoard shows the text as it is, not as Markdown. */
void lm_tensorboard_add_text(lm_tensorboard *events, int64_t step, const char *tag, const char *text);
void lm_tensorboard_sync(lm_tensorboard *events);
void lm_tensorboard_close(lm_tensorboard *events);
