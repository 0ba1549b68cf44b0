/* A rank's main thread shows its progress in the heartbeat, which the watchdog's thread reads. The CUDA module writes
 * to it too, so the functions are inline. They accept NULL, because a single rank has no heartbeat. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

typedef struct lm_heartbeat {
    atomic_long beats;
    _Atomic(const char *) collective; /* This names the collective that the rank waits in, or that it began last. */
    atomic_bool is_waiting;
    _Atomic(const char *) mpi_failure;
    atomic_bool given_up; /* The job is ending, and no collective's result may be trusted any more. */

    /* These reach the device's collective library, NCCL. A thread must hold the lock to call it. */
    pthread_mutex_t lock;
    void *library;                         /* This is NULL if the device has no such library. */
    const char *(*failure)(void *library); /* This returns NULL unless the library has failed. */
    void (*abort)(void *library);          /* This ends all waits for the library, and may never return. */
} lm_heartbeat;

/* Work that is done while the rank waits for a collective does not count as progress. */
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
