/* The checkpointer decides when a run is saved, saves it, and deletes the checkpoints that are no longer wanted.
 *
 * A save in the background pauses the training only to gather the tensors into the ranks' snapshots. A thread of each
 * rank then writes that rank's files, and once all have, a thread of rank 0 publishes the checkpoint. The main threads
 * agree on the end of each stage between steps and between an evaluation's rounds, since the writers may not call MPI.
 */
#pragma once

#include <stdatomic.h>

#include "common/formats/save_dir.h"
#include "train/checkpoint/lease.h"
#include "train/checkpoint/snapshot.h"
#include "train/checkpoint/tensor_writer.h"
#include "train/options/options.h"

/* This is one rank's part in a stage of a save. Its thread owns `seconds`, `status` and `error` until `is_done`. */
typedef struct {
    bool is_started, has_thread;
    atomic_bool is_done;
    pthread_t thread;
    double started, seconds, pooled_seconds;
    lm_status status;
    lm_error error;
} lm_save_work;

/* A save has its own copy of all that the next steps change. */
typedef struct {
    enum { LM_SAVE_OVER, LM_SAVE_WRITING, LM_SAVE_PUBLISHING } stage;
    bool is_in_background;
    lm_training_state state;
    lm_model_config config;
    lm_path draft;
    int units;
    lm_unit_checksums *checksums; /* [units] */
    double started, pause_seconds;
    double seconds; /* The save would have taken this long so far, had the ranks waited for it. */
    lm_save_work work;
} lm_save;

/* A zeroed checkpointer is closed. An open one must not move. */
typedef struct {
    const lm_train_options *options;
    const lm_lease *lease;
    const lm_optimizer *optimizer;
    const lm_comm *comm;
    int64_t
        saved_step; /* This is the step of the newest save, even one in flight, or the step that the run began at. */
    lm_step_list kept;

    /* Every checkpoint carries these. Only rank 0 needs them, and the checkpointer releases the two objects. */
    const lm_tokenizer_files *tokenizer;
    json_t *settings, *source;

    lm_prepared_tokenizer prepared_tokenizer;
    lm_tensor_writer *writer;
    lm_snapshot snapshot;
    int64_t snapshot_limit, growth; /* These are the members of an lm_snapshot_request. */
    lm_save save;                   /* This is the newest save. */
} lm_checkpointer;

/* Rank 0 calls this before anything else is written. It clears away what killed jobs left in save_dir. If the run
 * starts from a checkpoint there, it also sets aside the later ones and deletes the surplus. */
LM_CHECKED lm_status lm_checkpointer_tidy(lm_checkpointer *checkpointer, bool starts_in_save_dir,
                                          lm_progress_counts counts, lm_error *err);

/* This returns whether --save_every or --checkpoint_interval asks for a checkpoint now. */
bool lm_checkpointer_is_due(const lm_checkpointer *checkpointer, lm_progress_counts counts, bool interval_has_passed);

/* This collective call reserves the snapshot, if the job has a periodic save before its end and the memory can be
 * spared. It comes after the first step, by when the run has touched nearly all of its own memory. */
void lm_checkpointer_reserve(lm_checkpointer *checkpointer, int64_t last_step, int64_t growth);

typedef struct {
    lm_progress_counts counts;
    lm_loss_scale loss_scale;
    bool is_last;   /* The job ends with this save, so it is not left in flight. */
    double started; /* The training paused at this time, by lm_now. */
} lm_save_request;

/* This collective call needs the previous save to be over. The ranks share out the files, and the folder gets its name
 * once all are safe on disk. With a snapshot, the call only fills that and leaves the save in flight. */
LM_CHECKED lm_status lm_checkpointer_save(lm_checkpointer *checkpointer, lm_save_request request, lm_error *err);

static inline bool lm_checkpointer_is_saving(const lm_checkpointer *checkpointer) {
    return checkpointer->save.stage != LM_SAVE_OVER;
}

/* This collective call starts whichever stage of a save in flight can start, or with `waits` takes the save to its end.
 * A failure ends the save, and reaches all ranks. */
LM_CHECKED lm_status lm_checkpointer_advance(lm_checkpointer *checkpointer, bool waits, lm_error *err);

/* No save may be in flight. */
void lm_checkpointer_close(lm_checkpointer *checkpointer);
