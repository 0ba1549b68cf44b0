#include "train/checkpoint/clock.h"

#include <math.h>
#include <signal.h>
#include <stdatomic.h>
#include <stddef.h>

#include "common/base/log.h"
#include "common/base/memory.h"

enum { SIGNAL_COUNT = 3 };
static const int stop_signals[SIGNAL_COUNT] = {SIGUSR1, SIGTERM, SIGINT};

static struct sigaction earlier_actions[SIGNAL_COUNT];
static sigset_t earlier_mask;
static atomic_int caught;

/* The handler runs only in a library's thread that has lifted the block. */
static void note_signal(int number) {
    caught = number;
}

void lm_clock_block_signals(void) {
    struct sigaction action = {.sa_handler = note_signal, .sa_flags = SA_RESTART};
    sigemptyset(&action.sa_mask);
    for (int i = 0; i < SIGNAL_COUNT; i++)
        sigaddset(&action.sa_mask, stop_signals[i]);
    sigprocmask(SIG_BLOCK, &action.sa_mask, &earlier_mask);
    for (int i = 0; i < SIGNAL_COUNT; i++)
        sigaction(stop_signals[i], &action, &earlier_actions[i]);
}

void lm_clock_unblock_signals(void) {
    for (int i = 0; i < SIGNAL_COUNT; i++)
        sigaction(stop_signals[i], &earlier_actions[i], NULL);
    pthread_sigmask(SIG_SETMASK, &earlier_mask, NULL);
}

int lm_clock_signal(void) {
    sigset_t pending;
    sigpending(&pending);
    for (int i = 0; i < SIGNAL_COUNT; i++)
        if (sigismember(&pending, stop_signals[i])) return stop_signals[i];
    return caught;
}

const char *lm_clock_signal_name(int number) {
    return number == SIGUSR1 ? "SIGUSR1" : number == SIGTERM ? "SIGTERM" : "SIGINT";
}

static const double ASSUMED_BYTES_A_SECOND = 200e6;
static const double SAFETY_FACTOR = 2;
static const double LAUNCH_AND_EXIT_SECONDS = 60;

lm_clock lm_clock_start(const lm_comm *comm, lm_time_limits limits, int64_t checkpoint_bytes) {
    double now = lm_now(), save = (double)checkpoint_bytes / ASSUMED_BYTES_A_SECOND;
    /* A guess must not use up a short job. */
    return (lm_clock){comm, limits, .read_at = now, .saved_at = now, .longest_save = fmin(save, limits.wall_time / 4)};
}

static lm_clock_verdict read_alone(lm_clock *clock) {
    double interval = clock->limits.checkpoint_interval, limit = clock->limits.wall_time, now = lm_now();
    clock->longest_interval = fmax(clock->longest_interval, now - clock->read_at);
    clock->read_at = now;
    double saving = (clock->has_save_in_flight ? 2 : 1) * clock->longest_save;
    double margin = SAFETY_FACTOR * (clock->longest_interval + saving) + fmin(LAUNCH_AND_EXIT_SECONDS, limit / 10);
    clock->time_was_up |= limit > 0 && now - clock->limits.launched + margin >= limit;
    return (lm_clock_verdict){interval > 0 && now - clock->saved_at >= interval, clock->time_was_up, lm_clock_signal()};
}

lm_clock_verdict lm_clock_agree(lm_clock *clock) {
    lm_clock_verdict own = read_alone(clock);
    int64_t any[] = {own.save, own.time_is_up, own.signal};
    lm_comm_all_reduce(clock->comm, any, LM_COUNT_OF(any), LM_I64, LM_REDUCE_MAX);
    clock->agreed = (lm_clock_verdict){any[0], any[1], (int)any[2]};
    return clock->agreed;
}

void lm_clock_note_pause(lm_clock *clock, bool has_saved) {
    clock->read_at = lm_now();
    if (has_saved) clock->saved_at = clock->read_at;
}

void lm_clock_note_save(lm_clock *clock, double seconds, bool is_in_flight) {
    bool replaces_estimate = !is_in_flight && !clock->has_timed_a_save;
    clock->longest_save = replaces_estimate ? seconds : fmax(clock->longest_save, seconds);
    clock->has_timed_a_save |= !is_in_flight;
    clock->has_save_in_flight = is_in_flight;
}

bool lm_clock_poll_never_stop(void *clock) {
    read_alone(clock);
    return false;
}

bool lm_clock_poll_signal(void *clock) {
    return read_alone(clock).signal;
}

bool lm_clock_poll_any_stop(void *clock) {
    return lm_clock_says_stop(read_alone(clock));
}
