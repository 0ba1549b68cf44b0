/* save_dir/tensorboard/: an event file for each job that added to the run.
 * A resume cuts the updates that will run again off the older files, for readers that take every record. Its own file
 * opens with a restart marker, for a TensorBoard that has read those updates already.
 * Events only repeat the other records, so a failure costs a warning and the rest of this job's events, not the run. */
#pragma once

#include "train/records/journal.h"

#define LM_EVENTS_FOLDER "tensorboard"

/* Zeroed means closed. */
typedef struct {
    lm_journal file;
    int64_t first_step;
    json_t *settings; /* until the first event, which makes the file */
} lm_events;

/* As for lm_metrics_replace_by_copy and lm_metrics_open. */
void lm_events_replace_by_copy(const lm_claim *claim);
void lm_events_open(lm_events *events, const lm_claim *claim, int64_t resumed_step, json_t *settings);

/* A scalar for each key of a line of metrics.jsonl. */
void lm_events_add_scalars(lm_events *events, json_t *line);
/* Shown as it is, not as Markdown. */
void lm_events_add_text(lm_events *events, int64_t step, const char *tag, const char *text);
void lm_events_sync(lm_events *events);
void lm_events_close(lm_events *events);
