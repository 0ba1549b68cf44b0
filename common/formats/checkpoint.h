/* This module knows one checkpoint's folder: its files' names, training_state.json, and the checks for damage.
 * docs/formats.md describes the format. */
#pragma once

#include "common/base/files.h"
#include "common/base/json.h"
#include "common/formats/hdf5_file.h"

#define LM_CONFIG_FILE "config.json"

typedef enum { LM_CHECKPOINT_WEIGHTS, LM_CHECKPOINT_OPTIMIZER, LM_CHECKPOINT_PARTS } lm_checkpoint_part;

typedef struct {
    int64_t step;           /* This many optimizer steps are done, skipped ones included. */
    int64_t sequences_seen; /* This is the position in the data loader's endless order. */
    int64_t tokens_seen;
    int64_t skipped_steps;
    /* These were skipped since the last good step, other than to lower the loss scale. */
    int64_t consecutive_bad_steps;
} lm_progress_counts;

/* This is the dynamic loss scale of a run in fp16. It is zeroed in any other run. */
typedef struct {
    double scale;        /* The next step uses this scale. */
    int64_t clean_steps; /* This many steps have had no overflow since the scale last changed. */
} lm_loss_scale;

typedef struct {
    lm_progress_counts counts;
    lm_loss_scale loss_scale;
    json_t *settings;        /* These are the options that shape the result, by name, and "data_hash". */
    int64_t schedule_origin; /* This many steps came before the learning rate schedule's first. */
    json_t *source; /* This is only written. It tells where the run's first weights came from, and may be NULL. */
    const uint64_t *tokenizer_checksum; /* A writer that gives this spares the parsing of tokenizer.json. */
} lm_training_state;

bool lm_checkpoint_has(const char *folder, lm_checkpoint_part part);
bool lm_checkpoint_has_state(const char *folder);
/* This tells whether the folder is, or was, a checkpoint rather than a folder of the user's. */
bool lm_checkpoint_is_recognised(const char *folder);

/* Each unit of the model has one file of each part. */
LM_CHECKED lm_status lm_checkpoint_create_file(lm_h5 *file, const char *folder, lm_checkpoint_part part, int unit,
                                               lm_error *err);
LM_CHECKED lm_status lm_checkpoint_open_file(lm_h5 *file, const char *folder, lm_checkpoint_part part, int unit,
                                             lm_error *err);

typedef struct {
    uint64_t of[LM_CHECKPOINT_PARTS];
} lm_unit_checksums;

/* This gives the file its final name, and reads it back for its checksum. */
LM_CHECKED lm_status lm_checkpoint_publish_file(lm_h5 *file, uint64_t *checksum, lm_error *err);
/* This writes training_state.json. All the other files must be there already, since it lists them. */
LM_CHECKED lm_status lm_checkpoint_write_state(const char *folder, const lm_training_state *state,
                                               const lm_unit_checksums *checksums, int units, lm_error *err);
/* This fails with the message for a file that one rank has written and another does not find. */
LM_CHECKED lm_status lm_checkpoint_fail_unshared(const char *path, lm_error *err);

/* The caller releases state->settings. */
LM_CHECKED lm_status lm_checkpoint_read_state(lm_training_state *state, const char *folder, lm_error *err);

/* The hash is taken over the checksums of the weights' files, which are read only if the state does not list them. */
LM_CHECKED lm_status lm_checkpoint_weights_hash(uint64_t *hash, const char *folder, int units, lm_error *err);

/* *source is JSON null for random weights, and NULL if the checkpoint does not say. The caller releases it. */
LM_CHECKED lm_status lm_checkpoint_read_source(json_t **source, const char *folder, lm_error *err);

/* This deletes the files that the state lists, and the state last, so that a second call can finish the first's
 * work. */
void lm_checkpoint_remove_files(const char *folder);

typedef struct {
    lm_status found; /* It is LM_BAD_INPUT for damage, and LM_FAILED if a read failed. */
    lm_error cause;
} lm_damage;

/* This checks that the files of the parts up to `needs` have their sizes. It reads only the state, which must be of
 * `step` unless that is negative. Damage is reported in *damage. The call itself fails only where another checkpoint
 * would be no remedy, as for a newer format or a file that may not be opened. */
LM_CHECKED lm_status lm_checkpoint_check_sizes(lm_damage *damage, const char *folder, int64_t step,
                                               lm_checkpoint_part needs, lm_error *err);
/* This checks the checksums of the parts up to `needs`, and reports as lm_checkpoint_check_sizes does. The files are
 * given to the ranks round-robin, and this rank reads its own whole. */
LM_CHECKED lm_status lm_checkpoint_check_contents(lm_damage *damage, const char *folder, lm_checkpoint_part needs,
                                                  int rank, int world_size, lm_error *err);
