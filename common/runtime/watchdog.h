/* Ends a job in which a rank is dead or frozen. Each of several ranks has a thread that watches the main thread's
 * heartbeat, so it does not matter where that is held up: in MPI, in a wait for the GPU, or in a launch. */
#pragma once

#include "common/base/option.h"
#include "kernels/comm.h"

typedef struct {
    double watchdog_timeout, watchdog_slow_timeout;
} lm_watchdog_options;

extern const lm_option lm_watchdog_option_table[];

/* Around lm_comm_start, which may hang too. On a single rank the second call ends the watch. */
void lm_watchdog_start(void);
void lm_watchdog_learn_rank(const lm_comm *comm);
void lm_watchdog_stop(void);

/* Until this call, the defaults hold. */
void lm_watchdog_set_timeouts(lm_watchdog_options options);

/* Names the work from here on, as "`what` `update`" or, if `update` is negative, as `what`. It is ordinary work. */
void lm_watchdog_enter(const char *what, int64_t update);
/* The present work has the slow time-out from here on. All ranks must say so, and meet again before their next work. */
void lm_watchdog_allow_slow_work(void);
