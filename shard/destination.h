/* These checks come before a dataset is written to its destination. */
#pragma once

#include "shard/inputs.h"

/* Refuses a name under which the index or `shards` shards would overwrite an input, or anything but the dataset
 * of that name. It also tidies up after a writer of that dataset that was killed. */
LM_CHECKED lm_status lm_check_destination(const char *index_path, int64_t shards, const lm_shard_inputs *inputs,
                                          lm_error *err);

/* Fails if the file system of the index's folder has less than `bytes` free. `temporary` is the part that is given
 * back. */
LM_CHECKED lm_status lm_check_free_space(const char *index_path, int64_t bytes, int64_t temporary, lm_error *err);

/* Counts the folders above the index that do not exist yet. */
int lm_count_missing_folders(const char *index_path);
/* Removes `count` folders above the index, as far as they are empty. */
void lm_remove_made_folders(const char *index_path, int count);
