/* The checkpoint folder save_dir/model_<step>: its names, training_state.json, and how it is found and published.
 * docs/checkpoints.md describes the format. */
#pragma once

#include "common/base/files.h"
#include "common/base/json.h"
#include "common/formats/hdf5_file.h"

typedef enum { LM_CHECKPOINT_WEIGHTS, LM_CHECKPOINT_OPTIMIZER } lm_checkpoint_part;

typedef struct {
    int64_t update_step; /* updates done */
    int64_t rows_seen;   /* the position in the endless row sequence */
    int64_t tokens_seen;
} lm_progress_counts;

/* Of a run in fp16; otherwise zeros. */
typedef struct {
    double scale;          /* for the next update */
    int64_t clean_updates; /* since the scale last changed */
    int64_t skipped_updates;
} lm_loss_scale;

typedef struct {
    lm_progress_counts counts;
    lm_loss_scale loss_scale;
    json_t *settings;        /* all that shapes the result: options by name, and "data_hash" */
    int64_t schedule_origin; /* the updates before the schedule's first */
} lm_training_state;

lm_path lm_checkpoint_path(const char *save_dir, int64_t step);
bool lm_checkpoint_has(const char *folder, lm_checkpoint_part part);

/* Each unit of the model has one file of each part. */
LM_CHECKED lm_status lm_checkpoint_create_file(lm_h5 *file, const char *folder, lm_checkpoint_part part, int unit,
                                               lm_error *err);
LM_CHECKED lm_status lm_checkpoint_open_file(lm_h5 *file, const char *folder, lm_checkpoint_part part, int unit,
                                             lm_error *err);

/* A checkpoint is written in this folder, whose name every rank knows. */
lm_path lm_checkpoint_draft_path(const char *save_dir, int64_t step);
/* Makes it afresh, and drops the drafts that killed runs left. */
LM_CHECKED lm_status lm_checkpoint_begin(const char *save_dir, int64_t step, lm_error *err);
/* Checks that the draft has every unit's files, adds training_state.json, and gives the folder its name. One that
 * has that name already is moved aside. */
LM_CHECKED lm_status lm_checkpoint_publish(const char *save_dir, const lm_training_state *state, int units,
                                           lm_error *err);

/* Deletes the checkpoints before `step`. Links, and files that a checkpoint does not list as its own, stay. */
void lm_checkpoint_remove_older(const char *save_dir, int64_t step);

/* The caller releases state->settings. */
LM_CHECKED lm_status lm_checkpoint_read_state(lm_training_state *state, const char *folder, lm_error *err);

/* The newest checkpoint whose files all have the sizes that it recorded; says what it skips. `found` is empty if
 * there are none at all. It is an error if there are some and none is whole. `needs` is the last part needed. */
LM_CHECKED lm_status lm_checkpoint_find(lm_path *found, const char *save_dir, lm_checkpoint_part needs, lm_error *err);
