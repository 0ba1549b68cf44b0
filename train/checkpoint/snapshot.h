/* A snapshot is the host memory from which a checkpoint is written in the background. A run takes it only from memory
 * that is spare, so it never decides whether the run fits, nor any size that the run chooses. */
#pragma once

#include "common/base/error.h"
#include "kernels/comm.h"

/* A zeroed snapshot has no memory. */
typedef struct {
    char *memory;
    int64_t bytes;
} lm_snapshot;

typedef struct {
    int64_t bytes;
    int64_t limit;  /* --device_memory leaves this much for the snapshot. */
    int64_t growth; /* The rank may yet need this much more host memory for other things. */
} lm_snapshot_request;

/* This collective call gives the snapshot its memory, with every page touched, or checks that the memory it has can
 * still be spared. If any node is short, all ranks free theirs and fail with the same reason. */
LM_CHECKED lm_status lm_snapshot_reserve(lm_snapshot *snapshot, lm_snapshot_request request, const lm_comm *comm,
                                         lm_error *err);
void lm_snapshot_free(lm_snapshot *snapshot);
