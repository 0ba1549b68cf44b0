/* The checkpointer decides when a run is saved, saves it, and deletes the checkpoints that are no longer wanted. */
#pragma once

#include "common/formats/save_dir.h"
#include "train/checkpoint/lease.h"
#include "train/options/options.h"

/* Any rank may meet such a tensor, and only its message reaches the others. */
#define LM_NOT_FINITE_IN_SAVE "not finite, so the run has diverged and is not saved"

/* A zeroed checkpointer is closed. */
typedef struct {
    const lm_train_options *options;
    const lm_lease *lease;
    int64_t saved_step; /* This is the step of the newest checkpoint in save_dir, or the step that the run began at. */
    lm_step_list kept;

    /* Every checkpoint carries these. Only rank 0 needs them, and the checkpointer releases the two objects. */
    const lm_tokenizer_files *tokenizer;
    json_t *settings, *source;
} lm_checkpointer;

/* Rank 0 calls this before anything else is written. It clears away what killed jobs left in save_dir. If the run
 * starts from a checkpoint there, it also sets aside the later ones and deletes the surplus. */
LM_CHECKED lm_status lm_checkpointer_tidy(lm_checkpointer *checkpointer, bool starts_in_save_dir,
                                          lm_progress_counts counts, lm_error *err);

/* This returns whether --save_every or --checkpoint_interval asks for a checkpoint now. */
bool lm_checkpointer_is_due(const lm_checkpointer *checkpointer, lm_progress_counts counts, bool interval_has_passed);

/* The call is collective. The ranks share out the files, and the folder gets its name once all are safe on disk. */
LM_CHECKED lm_status lm_checkpointer_save(lm_checkpointer *checkpointer, const lm_optimizer *optimizer,
                                          lm_progress_counts counts, lm_loss_scale loss_scale, lm_error *err);

void lm_checkpointer_close(lm_checkpointer *checkpointer);
