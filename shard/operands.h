/* This module finds the data paths for which a folder or a pattern stands. */
#pragma once

#include "common/data/listing.h"

typedef enum {
    LM_ALL_DATA, /* A folder stands for its datasets, and each .bin that is no shard of one. */
    /* A folder stands for those .bin files alone, as the datasets may be made of them, or else for its only dataset,
     * or else for its Parquet and Arrow files. */
    LM_ONE_SOURCE,
} lm_folder_use;

/* This appends the paths, in the order of their names' bytes. The caller frees the list in any case. */
LM_CHECKED lm_status lm_expand_operand(lm_path_list *paths, const char *operand, lm_folder_use use, lm_error *err);

/* This tells whether `path` is a DIR/NAME-00000.bin that has no index of its own, beside a DIR/NAME.h5 that no token
 * file has. */
bool lm_find_dataset_of_shard(lm_path *index_path, const char *path);
