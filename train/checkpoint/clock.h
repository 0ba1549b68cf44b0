/* When signals, --wall_time and --checkpoint_interval want a run saved or stopped. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "kernels/comm.h"

typedef struct {
    bool save, time_is_up;
    int signal; /* its number, or 0 */
} lm_verdict;

static inline bool lm_verdict_stops(lm_verdict verdict) {
    return verdict.time_is_up || verdict.signal;
}

typedef struct {
    double launched;
    double wall_time, checkpoint_interval; /* 0 is off */
} lm_time_limits;

/* Times are lm_now's, and each rank has its own. */
typedef struct {
    const lm_comm *comm;
    lm_time_limits limits;
    double read_at, saved_at;
    double longest_stretch; /* between two readings: an update, or a round of an evaluation */
    double longest_save;    /* an estimate until `has_timed_a_save` */
    bool has_timed_a_save;
    bool time_was_up;  /* once it is, it stays so, as a signal does */
    lm_verdict agreed; /* the last of lm_clock_agree */
} lm_clock;

lm_clock lm_clock_start(const lm_comm *comm, lm_time_limits limits, int64_t checkpoint_bytes);

/* Collective: what any rank reads, so that all act at the same update. It does not wait for the device.
 * The time is up once the next reading and a save after it might not be over before --wall_time. */
lm_verdict lm_clock_agree(lm_clock *clock);

/* After a save that began at the last reading. */
void lm_clock_note_save(lm_clock *clock);

/* Long work asks one of these between its parts. Each reads the lm_clock on this rank alone. */
typedef bool lm_gives_way(void *clock);
lm_gives_way lm_gives_way_never, lm_gives_way_to_signal, lm_gives_way_to_any_stop;
