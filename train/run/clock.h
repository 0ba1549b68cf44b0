/* When signals, --wall_time and --checkpoint_interval want a run saved or stopped. */
#pragma once

#include "train/run/run.h"

/* Times are lm_now's, and each rank has its own. */
typedef struct {
    const lm_run *run;
    double read_at, saved_at;
    double longest_stretch; /* between two readings: an update, or a round of an evaluation */
    double longest_save;    /* an estimate until `has_timed_a_save` */
    bool has_timed_a_save;
    bool time_was_up; /* once it is, it stays so */
} lm_clock;

typedef struct {
    bool save, time_is_up;
    int signal; /* its number, or 0 */
} lm_verdict;

lm_clock lm_clock_start(const lm_run *run);

/* On this rank. The time is up once the next reading and a save after it might not be over before --wall_time. */
lm_verdict lm_clock_read(lm_clock *clock);
/* Collective: what any rank reads, so that all act at the same update. It does not wait for the device. */
lm_verdict lm_clock_agree(lm_clock *clock);

/* After a save that began at the last reading. */
void lm_clock_note_save(lm_clock *clock);

static inline bool lm_verdict_stops(lm_verdict verdict) {
    return verdict.time_is_up || verdict.signal;
}
