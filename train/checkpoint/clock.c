#include "train/checkpoint/clock.h"

#include <math.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "train/checkpoint/signals.h"

static const double ASSUMED_BYTES_A_SECOND = 200e6;
static const double SAFETY_FACTOR = 2;
static const double LAUNCH_AND_EXIT_SECONDS = 60;

lm_clock lm_clock_start(const lm_comm *comm, lm_time_limits limits, int64_t checkpoint_bytes) {
    double now = lm_now(), save = (double)checkpoint_bytes / ASSUMED_BYTES_A_SECOND;
    /* A guess must not use up a short job. */
    return (lm_clock){comm, limits, .read_at = now, .saved_at = now, .longest_save = fmin(save, limits.wall_time / 4)};
}

static lm_verdict read_alone(lm_clock *clock) {
    double interval = clock->limits.checkpoint_interval, limit = clock->limits.wall_time, now = lm_now();
    clock->longest_stretch = fmax(clock->longest_stretch, now - clock->read_at);
    clock->read_at = now;
    double margin =
        SAFETY_FACTOR * (clock->longest_stretch + clock->longest_save) + fmin(LAUNCH_AND_EXIT_SECONDS, limit / 10);
    clock->time_was_up |= limit > 0 && now - clock->limits.launched + margin >= limit;
    return (lm_verdict){interval > 0 && now - clock->saved_at >= interval, clock->time_was_up, lm_signal_received()};
}

lm_verdict lm_clock_agree(lm_clock *clock) {
    lm_verdict own = read_alone(clock);
    int64_t any[] = {own.save, own.time_is_up, own.signal};
    lm_comm_all_reduce(clock->comm, any, LM_COUNT_OF(any), LM_I64, LM_REDUCE_MAX);
    clock->agreed = (lm_verdict){any[0], any[1], (int)any[2]};
    return clock->agreed;
}

void lm_clock_note_save(lm_clock *clock) {
    double now = lm_now();
    clock->longest_save = fmax(clock->has_timed_a_save ? clock->longest_save : 0, now - clock->read_at);
    clock->has_timed_a_save = true;
    clock->read_at = clock->saved_at = now;
}

bool lm_gives_way_never(void *clock) {
    read_alone(clock);
    return false;
}

bool lm_gives_way_to_signal(void *clock) {
    return read_alone(clock).signal;
}

bool lm_gives_way_to_any_stop(void *clock) {
    return lm_verdict_stops(read_alone(clock));
}
