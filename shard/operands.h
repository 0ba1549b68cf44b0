/* The data paths for which a folder or a pattern stands. */
#pragma once

#include "common/data/listing.h"

typedef enum {
    LM_ALL_DATA,   /* its datasets, and each .bin that is no shard of one */
    LM_ONE_SOURCE, /* those .bin files alone, as the datasets may be made of them; or else its only dataset */
} lm_folder_use;

/* Appends the paths, in the order of their names' bytes. The caller frees the list in any case. */
LM_CHECKED lm_status lm_expand_operand(lm_path_list *paths, const char *operand, lm_folder_use use, lm_error *err);

/* Whether `path` is a DIR/NAME-00000.bin that has no index of its own, beside a DIR/NAME.h5 that no token file has. */
bool lm_find_dataset_of_shard(lm_path *index_path, const char *path);
