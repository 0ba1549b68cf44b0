/* MPI's own wait spins, which starves the rank that it waits for whenever ranks share a core. So we poll. */
#pragma once

#include <sched.h>
#include <unistd.h>

enum { LM_BUSY_POLLS = 2000, LM_NAP_MICROSECONDS = 20 };

/* Between two polls. `polls` starts at 0. */
static inline void lm_pause(int *polls) {
    if (*polls < LM_BUSY_POLLS) {
        ++*polls;
        sched_yield();
    } else {
        usleep(LM_NAP_MICROSECONDS);
    }
}
