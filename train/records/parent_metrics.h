/* A run that continues another keeps a copy of the metrics that led to its first weights, so that its curves stay whole
 * when the earlier runs are moved or deleted. */
#pragma once

#include "common/base/error.h"

/* Rank 0 calls this when a run begins in `save_dir`. `checkpoint` is the one that it continues, or NULL. Metrics that
 * cannot be read get a notice, and are no error. */
LM_CHECKED lm_status lm_parent_metrics_save(const char *save_dir, const char *checkpoint, lm_error *err);
