/* What a rank's main thread shows of its progress, for the watchdog's thread. The CUDA module writes to it too, so
 * all of it is inline. A single rank has none, and each call then takes NULL. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

typedef struct lm_heartbeat {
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
} lm_heartbeat;

/* What happens inside a wait is no progress. */
static inline void lm_heartbeat_beat(lm_heartbeat *heartbeat) {
    if (heartbeat && !heartbeat->is_waiting) heartbeat->beats++;
}

static inline void lm_heartbeat_begin_wait(lm_heartbeat *heartbeat, const char *collective) {
    if (!heartbeat) return;
    lm_heartbeat_beat(heartbeat);
    if (collective) heartbeat->collective = collective;
    heartbeat->is_waiting = collective != NULL;
}

static inline void lm_heartbeat_end_wait(lm_heartbeat *heartbeat) {
    if (!heartbeat) return;
    heartbeat->beats++;
    heartbeat->is_waiting = false;
}
