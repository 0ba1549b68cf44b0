/* The tensor writer makes a checkpoint's HDF5 files. Each file has one rank that writes it, to which the other ranks
 * send their local shards. That happens either a little at a time, or first into a snapshot in host memory. */
#pragma once

#include "train/step/optimizer.h"

/* Any rank may meet such a tensor, and only its message reaches the others. */
#define LM_NOT_FINITE_IN_SAVE "not finite, so the run has diverged and is not saved"

typedef struct lm_tensor_writer lm_tensor_writer;

/* One writer serves all saves of a run. Closing accepts NULL. */
lm_tensor_writer *lm_tensor_writer_open(const lm_optimizer *optimizer);
void lm_tensor_writer_close(lm_tensor_writer *writer);

/* A rank's snapshot holds the arrays of the files that it writes. The second call needs only a planned optimizer. */
int64_t lm_tensor_writer_snapshot_bytes(const lm_tensor_writer *writer);
int64_t lm_tensor_writer_largest_snapshot(const lm_optimizer *optimizer);

/* This collective call gathers and writes the tensors 8 MiB at a time, and gives all ranks the same status. After a
 * success this rank's files are on disk in `folder`, and it has set their entries of `checksums`, one for each unit. */
LM_CHECKED lm_status lm_tensor_writer_stream(lm_tensor_writer *writer, const char *folder, lm_unit_checksums *checksums,
                                             lm_error *err);

/* These two calls make the same files. The first is collective, and fills the snapshot. The second uses neither MPI nor
 * the device, so it may run on another thread beside the next steps, which never call HDF5. */
LM_CHECKED lm_status lm_tensor_writer_gather(lm_tensor_writer *writer, char *snapshot, lm_error *err);
LM_CHECKED lm_status lm_tensor_writer_write(lm_tensor_writer *writer, const char *snapshot, const char *folder,
                                            lm_unit_checksums *checksums, lm_error *err);
