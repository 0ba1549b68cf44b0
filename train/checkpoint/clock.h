/* The clock tells when a signal, --wall_time or --checkpoint_interval wants the run saved or stopped.
 *
 * USR1, TERM and INT ask a run to save and stop. They are blocked in every thread and polled between steps, so they
 * interrupt no system call, not even those that SA_RESTART leaves out. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "kernels/comm.h"

/* This must be called while the process has one thread, since later threads inherit the block. */
void lm_clock_block_signals(void);
/* Work that has nothing to save calls this. The signals then act as before, also one that is already pending. */
void lm_clock_unblock_signals(void);
/* This returns the number of a signal that this process has received since they were blocked, or 0. */
int lm_clock_signal(void);
const char *lm_clock_signal_name(int number);

typedef struct {
    bool save, time_is_up;
    int signal; /* This is the signal's number, or 0. */
} lm_clock_verdict;

static inline bool lm_clock_says_stop(lm_clock_verdict verdict) {
    return verdict.time_is_up || verdict.signal;
}

typedef struct {
    double launched;
    double wall_time, checkpoint_interval; /* A value of 0 turns the limit off. */
} lm_time_limits;

/* Each rank has its own clock, whose times come from lm_now. */
typedef struct {
    const lm_comm *comm;
    lm_time_limits limits;
    double read_at, saved_at;
    double longest_interval; /* Between two readings lies a step, or a round of an evaluation. */
    double longest_save;     /* This is an estimate until `has_timed_a_save`. */
    bool has_timed_a_save, has_save_in_flight;
    bool time_was_up;        /* Once the time is up it stays so, as a signal does. */
    lm_clock_verdict agreed; /* lm_clock_agree keeps its last result here. */
} lm_clock;

lm_clock lm_clock_start(const lm_comm *comm, lm_time_limits limits, int64_t checkpoint_bytes);

/* This all-reduces the ranks' readings, so that all act at the same step. It does not wait for the device. The time is
 * up once the next reading, any save in flight and a save after those might not be over before --wall_time. */
lm_clock_verdict lm_clock_agree(lm_clock *clock);

/* This keeps the time since the last reading from counting as a step's. With `has_saved`, the state was saved or copied
 * in that time, and --checkpoint_interval starts again. */
void lm_clock_note_pause(lm_clock *clock, bool has_saved);
/* This notes how long the newest save took, or has taken so far. */
void lm_clock_note_save(lm_clock *clock, double seconds, bool is_in_flight);

/* Long work asks one of these between its parts whether it must stop. Each reads the lm_clock on this rank alone. */
typedef bool lm_clock_poll(void *clock);
lm_clock_poll lm_clock_poll_never_stop, lm_clock_poll_signal, lm_clock_poll_any_stop;
