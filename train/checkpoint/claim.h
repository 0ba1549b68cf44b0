/* One job at a time may change a save_dir. Its claim is the folder save_dir/.claim/<token>, whose time a thread of the
 * first rank keeps fresh. No file lock is used, since on many clusters those fail or hold on one node only. */
#pragma once

#include <pthread.h>

#include "common/base/files.h"
#include "kernels/comm.h"

/* Zeroed means not held. */
typedef struct {
    /* save_dir by way of the claim: "save_dir/.claim/<token>/../..". A successor removes the token's folder, and from
     * then on the system refuses these paths, wherever the job had stopped. So every change goes through this one. */
    lm_path folder;

    /* On the first rank. */
    lm_path own;          /* the token's folder */
    bool ousted_live_job; /* one that may wake, with its files still open */
    double beat_seconds;
    bool is_beating;
    pthread_t heart;
    pthread_mutex_t mutex;
    pthread_cond_t released;
} lm_claim;

static inline bool lm_claim_is_held(const lm_claim *claim) {
    return claim->folder.text[0];
}

/* Collective; save_dir must exist. Refuses a live holder by name. One that cannot be seen from here loses its claim
 * when it has been silent for its `timeout`, in seconds, so this call may wait that long. A signal at the first
 * rank ends the wait with LM_STOPPED. */
LM_CHECKED lm_status lm_claim_take(lm_claim *claim, const char *save_dir, double timeout, const lm_comm *comm,
                                   lm_error *err);

/* `status`, unless the claim is lost: that is then the failure, and the cause of any other. */
LM_CHECKED lm_status lm_claim_check(const lm_claim *claim, lm_status status, lm_error *err);

/* Not collective. */
void lm_claim_release(lm_claim *claim);
