/* One job at a time may change a save_dir. Its lease is the folder save_dir/.claim/<token>, whose time a heartbeat
 * thread of rank 0 keeps fresh. No file lock is used, since on many clusters those fail or hold on one node only. */
#pragma once

#include <pthread.h>

#include "common/base/files.h"
#include "kernels/comm.h"

/* A zeroed lease is not held. */
typedef struct {
    /* Every change to save_dir goes through this path, "save_dir/.claim/<token>/../..". A successor removes the token's
     * folder, and from then on the system refuses the path, wherever this job had stopped. */
    lm_path folder;

    /* Only rank 0 has the members below. */
    lm_path token_folder;
    bool ousted_live_job; /* The previous owner may wake up, with its files still open. */
    double heartbeat_seconds;
    bool has_heartbeat;
    pthread_t heartbeat_thread;
    pthread_mutex_t mutex;
    pthread_cond_t released;
} lm_lease;

static inline bool lm_lease_is_held(const lm_lease *lease) {
    return lease->folder.text[0];
}

/* The call is collective, and save_dir must exist. A live owner is refused by name. An owner that cannot be seen from
 * here loses its lease when it has been silent for its own `timeout`, in seconds, so the call may wait that long. A
 * signal at rank 0 ends the wait with LM_STOPPED. */
LM_CHECKED lm_status lm_lease_acquire(lm_lease *lease, const char *save_dir, double timeout, const lm_comm *comm,
                                      lm_error *err);

/* This returns `status`, unless the lease is lost. That loss is then the failure, since it is the cause of
 * any other. */
LM_CHECKED lm_status lm_lease_check(const lm_lease *lease, lm_status status, lm_error *err);

/* Each rank releases the lease by itself. */
void lm_lease_release(lm_lease *lease);
