/* A step file is FOLDER/step_K.safetensors in save_dir: tensors of one step, in fp32, under the parameters' names and
 * in their true shapes. Rank 0 writes it, and the other ranks send it their local shards. */
#pragma once

#include "train/sharding/shards.h"

#define LM_GRADIENTS_FOLDER "gradients"
#define LM_INITIAL_WEIGHTS_FOLDER "initial_weights"

/* A zeroed file is closed. */
typedef struct {
    const lm_shards *shards;
    bool (*includes)(const lm_parameter *p);
    float *staged;
    lm_output output;
    lm_status status; /* A failure waits here, so that rank 0 goes on receiving until the file is complete. */
    lm_error error;
} lm_step_file;

lm_path lm_step_file_path(const char *folder, int64_t step);
/* This returns whether the step's file has the mark that lm-train gives it. */
bool lm_step_file_is_own(const char *folder, int64_t step);

/* All ranks call this, and then lm_step_file_add_unit for each unit from the last to the first, which is the order of
 * the backward pass. The folder is made if it is missing, and what has the file's name is moved aside. */
void lm_step_file_begin(lm_step_file *file, const lm_shards *shards, const char *folder, int64_t step,
                        bool (*includes)(const lm_parameter *p));
/* This collective call adds the included parameters' tensors, divided by `divisor`. */
void lm_step_file_add_unit(lm_step_file *file, const lm_unit *unit,
                           lm_tensor (*local_rows)(const lm_shards *shards, const lm_parameter *p), double divisor);
/* This gives the file its name and closes it, or does nothing if it is closed. Only rank 0 can fail. */
LM_CHECKED lm_status lm_step_file_publish(lm_step_file *file, lm_error *err);
void lm_step_file_close(lm_step_file *file);

/* This deletes the folder's unfinished files, and those after `resumed_step`, whose steps will run again. A new run
 * gives a negative step, and a folder that has step files is moved aside. A file that lm-train did not write counts for
 * neither. */
LM_CHECKED lm_status lm_step_files_rewind(const char *folder, int64_t resumed_step, lm_error *err);
/* This returns the earliest step that has a file in the folder, or -1. */
int64_t lm_step_files_earliest(const char *folder);
