/* MPI's own wait spins, which starves the rank that it waits for whenever ranks share a core, and it cannot be given
 * up. So we poll. */
#pragma once

#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

#include "kernels/comm.h"
#include "kernels/heartbeat.h"

enum { LM_BUSY_POLLS = 2000, LM_NAP_MICROSECONDS = 20 };

/* Only the main thread may call MPI, so it ends the job on the watchdog's behalf. */
static inline void lm_abort_if_given_up(void) {
    if (lm_comm_heartbeat()->given_up) lm_comm_abort(EXIT_FAILURE);
}

static inline void lm_poll_until(bool (*is_done)(void *), void *context, const char *collective) {
    lm_abort_if_given_up();
    lm_heartbeat_begin_wait(lm_comm_heartbeat(), collective);
    for (int polls = 0; !is_done(context); lm_abort_if_given_up()) {
        if (polls < LM_BUSY_POLLS) {
            polls++;
            sched_yield();
        } else {
            usleep(LM_NAP_MICROSECONDS);
        }
    }
    lm_heartbeat_end_wait(lm_comm_heartbeat());
}
