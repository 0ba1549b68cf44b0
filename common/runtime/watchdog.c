#include "common/runtime/watchdog.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "common/base/launcher.h"
#include "common/base/log.h"
#include "common/runtime/agreement.h"
#include "common/runtime/roll_call.h"
#include "kernels/heartbeat.h"

#define TIMEOUT 600
#define SLOW_TIMEOUT 3600
#define QUOTED(text) #text
#define TEXT_OF(number) QUOTED(number)

/* Time is counted in ticks and not read from a clock, so that a job that is suspended loses none. */
enum { TICKS_A_SECOND = 10 };
enum {
    STAGGER_SECONDS = 2,   /* One rank can end the job in this time, so that the next need not report too. */
    ABORT_SECONDS = 10,    /* The process exits if the abort takes longer than this. */
    SHUTDOWN_SECONDS = 30, /* A job whose work is over waits this long for MPI's shutdown. */
};
/* A rank that stands still answers the roll call this often within the ordinary time-out. */
enum { ANSWERS_A_TIMEOUT = 4 };

const lm_option lm_watchdog_option_table[] = {
    {LM_OPTION(lm_watchdog_options, watchdog_timeout, LM_OPT_REAL), TEXT_OF(TIMEOUT),
     "in a job of several ranks, end the job when a rank has made no progress for this long; 0 is never", "SECONDS"},
    {LM_OPTION(lm_watchdog_options, watchdog_slow_timeout, LM_OPT_REAL), TEXT_OF(SLOW_TIMEOUT),
     "the time-out during slow work: loading, saving, refreshing projectors and restarting layers", "SECONDS"},
    {NULL},
};

static struct {
    atomic_bool is_watching, is_slow;
    atomic_int rank; /* This is -1 until MPI has started. */
    _Atomic double timeout, slow_timeout;
    _Atomic(const char *) what;
    _Atomic int64_t step;
    atomic_int exit_status; /* This is -1 until the job's work is over. */
    lm_error fault;

    /* The roll call's thread owns `cause` while `is_answering` is set. */
    atomic_bool is_answering, wants_cause, has_cause;
    lm_path cause;
} the = {
    .rank = -1, .timeout = TIMEOUT, .slow_timeout = SLOW_TIMEOUT, .what = "the start", .step = -1, .exit_status = -1};

static void tick(void) {
    nanosleep(&(struct timespec){.tv_nsec = 1000000000 / TICKS_A_SECOND}, NULL);
}

static bool library_has_failed(lm_heartbeat *heartbeat, const char *collective) {
    const char *failure = heartbeat->mpi_failure;
    if (!failure && pthread_mutex_trylock(&heartbeat->lock) == 0) {
        if (heartbeat->library) failure = heartbeat->failure(heartbeat->library);
        pthread_mutex_unlock(&heartbeat->lock);
    }
    if (failure)
        lm_error_set(&the.fault, "%s failed: %s; check the other ranks' nodes and the network", collective, failure);
    return failure;
}

static double time_limit(bool is_slow) {
    if (the.timeout == 0 || (is_slow && the.slow_timeout == 0)) return INFINITY;
    return fmax(the.timeout, is_slow ? the.slow_timeout : 0);
}

/* A rank that is not waiting may be the stuck one, which is worth a line of its own. */
static bool has_timed_out(const char *collective, double seconds, bool is_slow, bool is_waiting) {
    double stagger = is_waiting ? STAGGER_SECONDS * (double)lm_min(lm_max(0, the.rank), 2) : 0;
    if (seconds < time_limit(is_slow) + stagger) return false;
    lm_path cause = lm_path_of(", so this rank, or one that its GPU waits for, is stuck");
    if (is_waiting) cause = lm_path_of(", so another rank is dead, frozen or cut off");
    if (the.has_cause) cause = lm_path_of(": %s", the.cause.text);
    lm_error_set(&the.fault, "%s for %s %s %s%s; check the nodes and the network, or raise --watchdog_%stimeout",
                 is_waiting ? "waited" : "stood still", lm_duration_text(seconds).text, is_waiting ? "in" : "after",
                 collective, cause.text, is_slow ? "slow_" : "");
    return true;
}

static lm_path location(void) {
    return lm_path_of("%s, in %s%s", lm_rank_text(the.rank).text, the.what,
                      the.step >= 0 ? lm_path_of(" %" PRId64, the.step).text : "");
}

/* When a task dies, srun may send the others SIGTERM, and then kills them long before the time-out. The first two
 * ranks speak, since one of them may be the dead one. */
static bool may_be_killed_soon(double seconds, bool is_waiting) {
    sigset_t pending;
    return the.rank < 2 && is_waiting && seconds >= STAGGER_SECONDS && sigpending(&pending) == 0 &&
           sigismember(&pending, SIGTERM);
}

/* This writes to stderr directly, because the log is silent on all ranks but the first. */
static void *report_wait(void *context) {
    const lm_heartbeat *heartbeat = context;
    fprintf(stderr, "%s: %s: has SIGTERM, but still waits for other ranks in %s\n", program_invocation_short_name,
            location().text, heartbeat->collective);
    return NULL;
}

/* This runs in a thread of its own, since both the log and the abort may hang. */
static void *report_and_abort(void *context) {
    lm_heartbeat *heartbeat = context;
    lm_log_speak_up();
    lm_log("error: %s: %s", location().text, the.fault.message);
    pthread_mutex_lock(&heartbeat->lock);
    if (heartbeat->library) heartbeat->abort(heartbeat->library);
    heartbeat->library = NULL;
    pthread_mutex_unlock(&heartbeat->lock);
    return NULL;
}

static void *leave_report(void *context) {
    (void)context;
    lm_roll_call_leave_report(lm_path_of("%s: %s", location().text, the.fault.message).text);
    return NULL;
}

static void start_thread(void *(*body)(void *)) {
    pthread_t thread;
    int code = pthread_create(&thread, NULL, body, lm_comm_heartbeat());
    if (code)
        lm_log("warning: the watchdog cannot start a thread: %s; raise ulimit -u", strerror(code));
    else
        pthread_detach(thread);
}

/* This runs in a thread of its own, since the file system may hang. An answer may be one period late. */
static void *answer_roll_call(void *context) {
    const lm_heartbeat *heartbeat = context;
    long beats = heartbeat->beats;
    lm_roll_call_answer(heartbeat->is_waiting);
    if (the.wants_cause) {
        the.cause = lm_roll_call_cause(2 * the.timeout / ANSWERS_A_TIMEOUT);
        the.has_cause = the.cause.text[0] && heartbeat->beats == beats;
    }
    the.is_answering = false;
    return NULL;
}

/* A rank reads the others' answers with its last one before the time-out, when none of them can have given up yet. */
static void attend_roll_call(long still_ticks, bool is_slow) {
    if (still_ticks == 0) the.has_cause = false;
    double period = ceil(the.timeout * TICKS_A_SECOND / ANSWERS_A_TIMEOUT);
    double ticks_left = time_limit(is_slow) * TICKS_A_SECOND - (double)still_ticks;
    if (still_ticks == 0 || isinf(ticks_left) || fmod((double)still_ticks, period) != 0 || the.is_answering) return;
    the.wants_cause = !the.has_cause && ticks_left > period / 2 && ticks_left <= 3 * period / 2;
    the.is_answering = true;
    start_thread(answer_roll_call);
}

static void sleep_in_ticks(int seconds) {
    for (int ticks = 0; ticks < seconds * TICKS_A_SECOND && the.is_watching; ticks++)
        tick();
}

static void *report_shutdown(void *context) {
    lm_log("warning: MPI's shutdown has not finished in %ds, so the job ends without it; nothing is lost",
           SHUTDOWN_SECONDS);
    return context;
}

/* The launcher is asked to end the job, since it may take a rank's own exit for a failure, and since another rank may
 * be frozen. It is first given time to read the log. */
static void bound_shutdown(void) {
    sleep_in_ticks(SHUTDOWN_SECONDS);
    if (!the.is_watching) return;
    start_thread(report_shutdown);
    sleep(1);
    if (lm_launcher_end_job(the.exit_status)) sleep(ABORT_SECONDS);
    _exit(the.exit_status);
}

static void *watch(void *context) {
    lm_heartbeat *heartbeat = context;
    long beats = -1, still_ticks = 0;
    for (bool is_ending = false, has_reported_wait = false; !is_ending;) {
        tick();
        if (the.exit_status >= 0) bound_shutdown();
        if (!the.is_watching) return NULL;
        is_ending = heartbeat->given_up;
        /* These are read before the beats, because a beat comes before they change. */
        bool is_slow = the.is_slow, is_waiting = heartbeat->is_waiting;
        long now = heartbeat->beats;
        still_ticks = now == beats ? still_ticks + 1 : 0;
        beats = now;
        double seconds = (double)still_ticks / TICKS_A_SECOND;
        if (!has_reported_wait && may_be_killed_soon(seconds, is_waiting)) {
            has_reported_wait = true;
            start_thread(report_wait);
        }
        attend_roll_call(still_ticks, is_slow);
        const char *collective = heartbeat->collective;
        if (library_has_failed(heartbeat, collective) || has_timed_out(collective, seconds, is_slow, is_waiting)) {
            heartbeat->given_up = true;
            is_ending = true;
            start_thread(report_and_abort);
            start_thread(leave_report);
        }
    }
    for (int ticks = 0; ticks < ABORT_SECONDS * TICKS_A_SECOND; ticks++)
        tick();
    _exit(LM_FAILED);
}

void lm_watchdog_start(void) {
    the.is_watching = true;
    start_thread(watch);
}

void lm_watchdog_learn_rank(const lm_comm *comm) {
    the.rank = comm->rank;
    the.is_watching = comm->world_size > 1;
    the.is_slow = true;
}

void lm_watchdog_enter_shutdown(int exit_status) {
    the.exit_status = exit_status;
}

void lm_watchdog_stop(void) {
    the.is_watching = false;
}

void lm_watchdog_set_timeouts(lm_watchdog_options options) {
    the.timeout = options.watchdog_timeout;
    the.slow_timeout = options.watchdog_slow_timeout;
}

void lm_watchdog_enter(const char *what, int64_t step) {
    lm_heartbeat_beat(lm_comm_heartbeat());
    the.what = what;
    the.step = step;
    the.is_slow = false;
}

void lm_watchdog_allow_slow_work(void) {
    the.is_slow = true;
}
