/* Writes a checkpoint's HDF5 files, on all ranks at once. */
#pragma once

#include "train/step/optimizer.h"

/* Collective, with the same status on all ranks. After a success every file is on disk, under its name in `folder`.
 * `checksums` has a zeroed entry for each unit. */
LM_CHECKED lm_status lm_write_tensor_files(lm_unit_checksums *checksums, const lm_optimizer *optimizer,
                                           const char *folder, lm_error *err);
