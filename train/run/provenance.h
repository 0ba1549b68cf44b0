/* A run's provenance is the weights that it began from, and the runs that those came through. settings.json and every
 * checkpoint record it, in the "source" object that docs/formats.md describes.
 *
 * A resumed job can then refuse a command that names other weights, and lm-eval compare can tell seeds from different
 * settings after the earlier runs have been moved or deleted. */
#pragma once

#include "train/run/start.h"

/* This collective call follows lm_start_find. It identifies the source, and checks a resumed job's command. Paths
 * decide first, because the first weights may have been deleted or trained further since. */
LM_CHECKED lm_status lm_provenance_check(lm_start *start, const lm_train_options *options, const lm_comm *comm,
                                         lm_error *err);

/* Rank 0 calls this to add the provenance to a new settings.json. */
void lm_provenance_record(json_t *settings, const lm_start *start, const lm_train_options *options);

/* Rank 0 calls this for the "source" of checkpoints with these settings, and releases it. It is JSON null for random
 * weights, and NULL if a resumed run's source is not known. A run that continues another with nothing changed takes
 * that run's source, so that both write the same checkpoints, byte for byte. */
json_t *lm_provenance_of_checkpoints(const lm_start *start, const lm_train_options *options, const json_t *settings);
