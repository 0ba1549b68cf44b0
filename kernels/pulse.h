/* What a rank's main thread shows of its progress, for the watchdog's thread. The CUDA module writes to it too, so
 * all of it is inline. A single rank has none, and each call then takes NULL. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

typedef struct lm_pulse {
    atomic_long beats;
    _Atomic(const char *) collective; /* that it waits in, or began last */
    atomic_bool is_waiting;
    _Atomic(const char *) mpi_failure;
    atomic_bool given_up; /* the job is ending, and no collective's result may be believed any more */

    /* A device's library of collectives, which only the holder of the lock may call. */
    pthread_mutex_t lock;
    void *library;                         /* NULL if there is none */
    const char *(*failure)(void *library); /* NULL while all is well */
    void (*abort)(void *library);          /* ends the waits for it; it may never return */
} lm_pulse;

/* What happens inside a wait is no progress. */
static inline void lm_pulse_beat(lm_pulse *pulse) {
    if (pulse && !pulse->is_waiting) pulse->beats++;
}

static inline void lm_pulse_begin_wait(lm_pulse *pulse, const char *collective) {
    if (!pulse) return;
    lm_pulse_beat(pulse);
    if (collective) pulse->collective = collective;
    pulse->is_waiting = collective != NULL;
}

static inline void lm_pulse_end_wait(lm_pulse *pulse) {
    if (!pulse) return;
    pulse->beats++;
    pulse->is_waiting = false;
}
