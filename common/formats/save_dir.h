/* This module names, finds, publishes and deletes the checkpoints in a save_dir. A folder is called model_<step> only
 * from when all of it is on disk until before any of it is deleted. */
#pragma once

#include "common/formats/checkpoint.h"
#include "kernels/comm.h"

lm_path lm_checkpoint_path(const char *save_dir, int64_t step);
/* A checkpoint is written in this folder. */
lm_path lm_checkpoint_draft_path(const char *save_dir, int64_t step);

/* This finds the highest step that a model_<step> is named after, whole or not, or -1. */
LM_CHECKED lm_status lm_save_dir_newest_step(int64_t *step, const char *save_dir, lm_error *err);

/* Readers are the processes that look for a checkpoint together, and divide the reading of it. The caller supplies the
 * collectives, so that a program with one process needs no MPI. */
typedef struct {
    const lm_comm *comm;
    lm_status (*agree)(const lm_comm *comm, lm_status status, lm_error *err);
    void (*broadcast)(const lm_comm *comm, void *data, int bytes, int root);
    bool checks_sizes_only; /* A caller that will read no tensor sets this. */
} lm_readers;

extern const lm_readers lm_lone_reader;

/* This collective lowers *step to the next one that a model_<step> is named after, whole or not, or to -1. */
LM_CHECKED lm_status lm_save_dir_step_below(int64_t *step, const char *save_dir, lm_readers readers, lm_error *err);

/* This collective finds the newest checkpoint that verifies up to the part `needs`, and logs those that it skips.
 * `found` is empty if there are none at all. It is an error if there are some and none verifies. Only the first rank
 * lists the folder, so all get one answer however stale their view of a network file system. */
LM_CHECKED lm_status lm_save_dir_find(lm_path *found, const char *save_dir, lm_checkpoint_part needs,
                                      lm_readers readers, lm_error *err);
/* This collective refuses a checkpoint that does not verify. */
LM_CHECKED lm_status lm_checkpoint_verify(const char *folder, lm_checkpoint_part needs, lm_readers readers,
                                          lm_error *err);

/* Only the one process that holds the lease on the save_dir may call the functions from here on. */

/* This gives the draft its name. What has that name already is moved aside. */
LM_CHECKED lm_status lm_save_dir_publish(const char *save_dir, int64_t step, lm_error *err);

/* This moves aside the checkpoints after the one that a run resumes from, so that no clearing counts or deletes
 * them. */
LM_CHECKED lm_status lm_save_dir_set_aside_after(const char *save_dir, int64_t step, lm_error *err);

/* This removes the drafts and finishes the deletions that killed runs left. */
void lm_save_dir_clear_leftovers(const char *save_dir);

/* The steps are in descending order. A zeroed list is empty. */
typedef struct {
    int64_t *items;
    int64_t count, capacity;
} lm_step_list;

/* This keeps the checkpoint of `step`, which must be safe, and the `count` - 1 before it, and deletes the older ones.
 * Links, folders that are no whole checkpoint, and files that a checkpoint does not list are neither counted nor
 * deleted. `kept` carries the checkpoints that were found whole from one call to the next, and the caller frees its
 * items. */
void lm_save_dir_keep_newest(lm_step_list *kept, const char *save_dir, int64_t step, int64_t count);
