/* A new dataset replaces an older one in four steps, so that a whole dataset stands under the name at every moment.
 *
 *   1. The shards are written in a staging folder, and the index under its temporary name.
 *   2. The folder is renamed to NAME.h5.incoming-HASH, after the shards in it.
 *   3. The index is renamed. From here on the new dataset counts, and readers prefer a shard in its incoming folder.
 *   4. The shards move out of the folder. An empty file in it stands for a surplus older shard, which is removed. */
#pragma once

#include "common/formats/dataset_index.h"

/* This returns DIR/NAME-00000.bin and on, for DIR/NAME.h5. */
lm_path lm_dataset_shard_path(const char *index_path, int64_t shard);
/* This inverts lm_dataset_shard_path, by the name alone. It gives -1 for a name that no shard has. */
int64_t lm_dataset_shard_number(lm_path *index_path, const char *path);

lm_path lm_dataset_staging_folder(const char *index_path);

/* This carries out steps 2 to 4 above. All files are synced already. A failure before step 3 leaves the older dataset
 * as it was. */
LM_CHECKED lm_status lm_dataset_hand_over(const char *index_path, const lm_shard_list *shards, lm_error *err);

/* This turns the names that an index lists into the paths at which its shards now lie. */
void lm_dataset_locate_shards(lm_shard_list *shards, const char *index_path);

/* This tidies up after a kill: it completes step 4 above, and removes all else that a writer of this dataset has
 * left. */
LM_CHECKED lm_status lm_dataset_tidy_up(const char *index_path, lm_error *err);

/* A new dataset may replace only an index that was written under the same name, and the shards that it lists. */
LM_CHECKED lm_status lm_dataset_check_index_replaceable(const char *index_path, lm_error *err);

/* This checks the index, the names of `shards` new shards, and the older shards beyond those, which would be deleted.
 * An interrupted handover must have been completed, since until then the shards beside it are not the listed ones. */
LM_CHECKED lm_status lm_dataset_check_replaceable(const char *index_path, int64_t shards, lm_error *err);
