/* The writer makes a checkpoint's HDF5 files, on all ranks at once. Each file has one rank that writes it, to which the
 * other ranks send their local shards. */
#pragma once

#include "train/step/optimizer.h"

/* The call is collective, with the same status on all ranks. After a success every file is on disk, under its name in
 * `folder`. `checksums` must have a zeroed entry for each unit. */
LM_CHECKED lm_status lm_writer_save_tensors(lm_unit_checksums *checksums, const lm_optimizer *optimizer,
                                            const char *folder, lm_error *err);
