/* A new dataset may replace only an index that was written under the same name, and the shards that it lists. */
#pragma once

#include <stdint.h>

#include "common/base/error.h"

LM_CHECKED lm_status lm_dataset_check_index_replaceable(const char *index_path, lm_error *err);

/* Checks the index, the names of `shards` new shards, and the older shards beyond those, which would be deleted.
 * An interrupted handover must have been completed, since until then the shards in place are not the listed ones. */
LM_CHECKED lm_status lm_dataset_check_replaceable(const char *index_path, int64_t shards, lm_error *err);
