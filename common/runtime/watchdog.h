/* The watchdog ends a job in which a rank is dead, frozen or cut off. Each of several ranks has a thread that watches
 * the main thread's heartbeat, so it does not matter where that is stuck: in MPI, in a wait for the GPU, or in a
 * launch. */
#pragma once

#include "common/base/option.h"
#include "kernels/comm.h"

typedef struct {
    double watchdog_timeout, watchdog_slow_timeout;
} lm_watchdog_options;

extern const lm_option lm_watchdog_option_table[];

/* These two calls go before and after lm_comm_start, which may hang too. On a single rank the second one stops the
 * watchdog. */
void lm_watchdog_start(void);
void lm_watchdog_learn_rank(const lm_comm *comm);
/* These two calls go before and after lm_comm_stop, once all ranks have done their work. If MPI's shutdown hangs, the
 * job soon ends with `exit_status` all the same, whatever the time-outs are. */
void lm_watchdog_enter_shutdown(int exit_status);
void lm_watchdog_stop(void);

/* The default time-outs apply until this call. */
void lm_watchdog_set_timeouts(lm_watchdog_options options);

/* This names the work that follows, for messages, as "`what` `step`", or as `what` if `step` is negative. The work gets
 * the ordinary time-out. */
void lm_watchdog_enter(const char *what, int64_t step);
/* This gives the present work the slow time-out. All ranks must call it, and must meet in a collective before their
 * next work. */
void lm_watchdog_allow_slow_work(void);
