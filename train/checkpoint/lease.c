#include "train/checkpoint/lease.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "common/base/json.h"
#include "common/base/log.h"
#include "common/base/output.h"
#include "common/runtime/agreement.h"
#include "common/runtime/roll_call.h"
#include "kernels/heartbeat.h"
#include "kernels/random.h"
#include "train/checkpoint/clock.h"

static const char LEASE_FOLDER[] = ".claim", BID_PREFIX[] = ".claim-", RECORD[] = "holder.json";
static const char ROLL_CALL[] = "roll_call";
enum { POLL_MICROSECONDS = 20000, MOST_BIDS = 8 };

/* An owner may be on its way out, so it counts as alive only after this many heartbeats, or seconds. */
enum { PROOF_OF_LIFE = 2 };
/* Clocks differ, so however old the last heartbeat looks, an owner is watched for this many seconds. */
static const double LEAST_WATCH = 5;

static const char HOST[] = "host", PID[] = "pid", PID_SPACE[] = "pid_space", STARTED[] = "started";
static const char CLUSTER[] = "slurm_cluster", JOB[] = "slurm_job", RESTARTS[] = "slurm_restarts";
static const char FOLDER[] = "folder", TIMEOUT[] = "timeout";

/* This returns the text of a file in /proc, which the caller frees, or NULL if it cannot be read. */
static char *kernel_text(const char *path) {
    char *text;
    int64_t bytes;
    lm_error unused;
    return lm_read_text(&text, &bytes, path, 1 << 16, &unused) == LM_OK ? text : NULL;
}

/* A process id means one process only within one boot of one machine, and one namespace. */
static json_t *pid_space(void) {
    char *boot = kernel_text("/proc/sys/kernel/random/boot_id");
    struct stat space;
    json_t *name = boot && stat("/proc/self/ns/pid", &space) == 0
                       ? json_sprintf("%.36s:%ju", boot, (uintmax_t)space.st_ino)
                       : NULL;
    free(boot);
    return name;
}

/* A copy of a running job's save_dir has that job's record too. */
static json_t *folder_identity(const char *path) {
    struct stat folder;
    return stat(path, &folder) == 0 ? json_sprintf("%ju:%ju", (uintmax_t)folder.st_dev, (uintmax_t)folder.st_ino)
                                    : NULL;
}

typedef struct {
    bool is_known, is_exiting;
    int64_t started; /* This is in clock ticks since the boot. */
} process;

/* The fields are numbered as in proc(5). The second is the name, in brackets, which may hold anything. */
static process look_up(int64_t pid) {
    enum { FLAGS_FIELD = 9, START_FIELD = 22, EXITING_FLAG = 4 };
    char *text = kernel_text(lm_path_of("/proc/%" PRId64 "/stat", pid).text), *at = text ? strrchr(text, ')') : NULL;
    process found = {0};
    for (int field = 3; at && field <= START_FIELD && (at = strchr(at + 1, ' ')); field++) {
        int64_t value = strtoll(at, NULL, 10);
        if (field == FLAGS_FIELD) found.is_exiting = value & EXITING_FLAG;
        if (field == START_FIELD) found = (process){true, found.is_exiting, value};
    }
    free(text);
    return found;
}

static json_t *variable(const char *name) {
    const char *value = getenv(name);
    return value && *value ? lm_json_string(value) : NULL;
}

/* This returns this process's record. It may be silent for `timeout` seconds before it counts as dead. */
static json_t *describe_self(const char *save_dir, double timeout) {
    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, sizeof host - 1);
    const char *restarts = getenv("SLURM_RESTART_COUNT");
    return json_pack("{s:o, s:i, s:o?, s:I, s:o?, s:o?, s:I, s:o?, s:f}", HOST, lm_json_string(host), PID,
                     (int)getpid(), PID_SPACE, pid_space(), STARTED, (json_int_t)look_up(getpid()).started, CLUSTER,
                     variable("SLURM_CLUSTER_NAME"), JOB, variable("SLURM_JOB_ID"), RESTARTS,
                     (json_int_t)(restarts ? strtoll(restarts, NULL, 10) : 0), FOLDER, folder_identity(save_dir),
                     TIMEOUT, timeout);
}

static int64_t number(const json_t *owner, const char *key) {
    return json_integer_value(json_object_get(owner, key));
}

static const char *text_of(const json_t *owner, const char *key) {
    return json_string_value(json_object_get(owner, key));
}

static bool agree_on(const json_t *a, const json_t *b, const char *key) {
    return json_equal(json_object_get(a, key), json_object_get(b, key));
}

/* Here and below, `owner` is NULL if its record cannot be read. */
static lm_path owner_text(const json_t *owner) {
    const char *host = text_of(owner, HOST), *job = text_of(owner, JOB);
    if (!host) return lm_path_of("an unknown process");
    return lm_path_of("process %" PRId64 " on %s%s%s", number(owner, PID), host, job ? ", of SLURM job " : "",
                      job ? job : "");
}

static double owner_timeout(const json_t *owner, double fallback) {
    double timeout = json_number_value(json_object_get(owner, TIMEOUT));
    return timeout > 0 ? timeout : fallback;
}

typedef enum { LIVENESS_UNKNOWN, ALIVE, DEAD } liveness;

/* Liveness is unknown for a process on another machine or in another container, or one that may own another folder. */
static liveness owner_liveness(const json_t *owner, const json_t *self) {
    int64_t pid = number(owner, PID);
    bool is_here = text_of(self, PID_SPACE) && agree_on(owner, self, PID_SPACE) && agree_on(owner, self, HOST);
    if (!is_here || pid <= 0 || pid > INT_MAX) return LIVENESS_UNKNOWN;
    if (kill((pid_t)pid, 0) != 0 && errno == ESRCH) return DEAD;
    process found = look_up(pid); /* /proc may hide another user's processes. */
    if (!found.is_known) return LIVENESS_UNKNOWN;
    if (found.is_exiting || found.started != number(owner, STARTED)) return DEAD;
    return agree_on(owner, self, FOLDER) ? ALIVE : LIVENESS_UNKNOWN;
}

typedef enum { OTHER_JOB, SAME_JOB, BEFORE_REQUEUE } job_relation;

/* SLURM's job id and its count of restarts decide the relation. */
static job_relation owner_relation(const json_t *owner, const json_t *self) {
    bool same_job = text_of(self, JOB) && agree_on(owner, self, JOB) && agree_on(owner, self, CLUSTER);
    if (!same_job || number(owner, RESTARTS) > number(self, RESTARTS)) return OTHER_JOB;
    return number(owner, RESTARTS) < number(self, RESTARTS) ? BEFORE_REQUEUE : SAME_JOB;
}

/* This returns the token folder of the present lease, or an empty path if there is no lease. */
static lm_path find_lease(const char *save_dir) {
    lm_path found = {0}, leases = lm_path_join(save_dir, LEASE_FOLDER);
    lm_path_list names;
    lm_list_folder(&names, leases.text, NULL);
    if (names.count > 0) found = lm_path_join(leases.text, names.items[0]);
    lm_path_list_free(&names);
    return found;
}

/* This returns the time of the last heartbeat, or NaN once the lease is gone. NFS asks its server at an open, where a
 * stat may answer from a cache. */
static double last_heartbeat(const char *token_folder) {
    struct stat info;
    int descriptor = open(token_folder, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    bool known = descriptor >= 0 ? fstat(descriptor, &info) == 0 : lstat(token_folder, &info) == 0;
    if (descriptor >= 0) close(descriptor);
    return known ? (double)info.st_mtim.tv_sec + 1e-9 * (double)info.st_mtim.tv_nsec : NAN;
}

typedef enum { GONE, SILENT, REQUEUED, BUSY, SIGNALLED } finding;

/* An earlier SLURM step of this very job is given the whole time-out to end. */
static finding watch(const char *token_folder, const json_t *owner, const json_t *self, double timeout) {
    job_relation relation = owner_relation(owner, self);
    double began = lm_now(), heartbeat = last_heartbeat(token_folder), age = fmax(0, (double)time(NULL) - heartbeat);
    double silent_at = began + fmax(timeout - age, fmin(timeout, LEAST_WATCH));
    bool said = false;
    for (int heartbeats = 0;; usleep(POLL_MICROSECONDS)) {
        liveness life = owner_liveness(owner, self);
        double now = lm_now(), latest = last_heartbeat(token_folder);
        if (life == DEAD || isnan(latest)) return GONE;
        if (relation == BEFORE_REQUEUE) return REQUEUED;
        if (latest != heartbeat) {
            heartbeats++;
            heartbeat = latest;
            silent_at = now + timeout;
        }
        bool is_known_alive = life == ALIVE && relation == OTHER_JOB;
        if (now >= silent_at && !is_known_alive) return SILENT;
        if (heartbeats >= PROOF_OF_LIFE && (relation == OTHER_JOB || now - began >= timeout)) return BUSY;
        if (is_known_alive && now - began >= fmin(timeout, PROOF_OF_LIFE)) return BUSY;
        if (lm_clock_signal()) return SIGNALLED;
        if (!said && !is_known_alive && now - began > PROOF_OF_LIFE + 1) {
            lm_log("waiting up to %s for the lease of %s to lapse", lm_duration_text(silent_at - now).text,
                   owner_text(owner).text);
            said = true;
        }
    }
}

static lm_path bid_path(const char *save_dir, const char *token) {
    return lm_path_of("%s%s", lm_path_join(save_dir, BID_PREFIX).text, token);
}

static lm_path save_dir_of(const char *token_folder) {
    return lm_path_folder(lm_path_folder(token_folder).text);
}

/* A lease is removed by its token's name, so that of two successors neither can remove the other's lease. It is renamed
 * first, so that a kill leaves no lease without its record. */
static bool withdraw(const char *token_folder) {
    lm_path aside = bid_path(save_dir_of(token_folder).text, lm_path_name(token_folder).text);
    if (rename(token_folder, aside.text) != 0) return errno == ENOENT;
    lm_remove_tree(aside.text);
    return true;
}

static lm_status outlast_owner(lm_lease *lease, const char *save_dir, const json_t *self, lm_error *err) {
    lm_path token_folder = find_lease(save_dir);
    if (!token_folder.text[0]) return LM_OK;
    json_t *owner;
    lm_error unreadable;
    if (lm_json_load(&owner, lm_path_join(token_folder.text, RECORD).text, 0, &unreadable)) owner = NULL;
    lm_path name = owner_text(owner);
    finding found = watch(token_folder.text, owner, self, owner_timeout(owner, owner_timeout(self, 0)));
    json_decref(owner);
    if (found == BUSY)
        return lm_refuse(err, "%s: is in use by %s; stop that job, or use another --save_dir", save_dir, name.text);
    if (found == SIGNALLED) {
        lm_log("stopped by %s while waiting for the lease of %s", lm_clock_signal_name(lm_clock_signal()), name.text);
        return LM_STOPPED;
    }
    lm_path report = lm_roll_call_find_report(lm_path_join(token_folder.text, ROLL_CALL).text);
    if (report.text[0]) lm_log("the watchdog ended the previous job: %s", report.text);
    if (found != GONE) {
        lm_log("taking %s over from %s, which %s", save_dir, name.text,
               found == SILENT ? "has fallen silent" : "was requeued");
        lease->ousted_live_job = true;
    }
    return withdraw(token_folder.text) ? LM_OK : lm_write_failure(token_folder.text, err);
}

/* A rename replaces only an empty folder, so one bid wins. The winner clears the others away, which they may notice
 * as any failure. */
static lm_status bid(bool *won, const char *save_dir, const char *token, const json_t *self, lm_error *err) {
    lm_path offer = bid_path(save_dir, token);
    lm_path own = lm_path_join(offer.text, token), leases = lm_path_join(save_dir, LEASE_FOLDER);
    lm_status status = lm_make_folders(own.text, err);
    if (!status) status = lm_json_save(lm_path_join(own.text, RECORD).text, self, err);
    if (!status && rename(offer.text, leases.text) != 0) status = lm_write_failure(leases.text, err);
    *won = lm_path_exists(lm_path_join(leases.text, token).text);
    lm_remove_tree(offer.text);
    return *won || find_lease(save_dir).text[0] ? LM_OK : status;
}

/* An abort can take many seconds on a host that is cut off. A successor must wait for such a job, and not be refused.
 */
static void *heartbeat_until_released(void *argument) {
    lm_lease *lease = argument;
    pthread_mutex_lock(&lease->mutex);
    while (lease->has_heartbeat) {
        double next = lm_now() + lease->heartbeat_seconds;
        struct timespec until = {(time_t)next, (long)(1e9 * (next - floor(next)))};
        if (pthread_cond_timedwait(&lease->released, &lease->mutex, &until) == ETIMEDOUT &&
            !lm_comm_heartbeat()->given_up)
            utimensat(AT_FDCWD, lease->token_folder.text, NULL, 0);
    }
    pthread_mutex_unlock(&lease->mutex);
    return NULL;
}

static lm_status start_heartbeat(lm_lease *lease, double timeout, lm_error *err) {
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC); /* This is the clock of lm_now. */
    pthread_cond_init(&lease->released, &attributes);
    pthread_condattr_destroy(&attributes);
    pthread_mutex_init(&lease->mutex, NULL);
    lease->heartbeat_seconds = fmin(1, timeout / 8);
    lease->has_heartbeat = true;
    int code = pthread_create(&lease->heartbeat_thread, NULL, heartbeat_until_released, lease);
    if (code == 0) return LM_OK;
    lease->has_heartbeat = false;
    return lm_fail(err, "cannot start a thread: %s; raise the limit on processes", strerror(code));
}

static lm_status win(lm_lease *lease, const char *save_dir, const char *token, double timeout, lm_error *err) {
    json_t *self = describe_self(save_dir, timeout);
    lm_status status = LM_OK;
    bool won = false;
    for (int bids = 0; bids < MOST_BIDS && !won && !status; bids++) {
        status = outlast_owner(lease, save_dir, self, err);
        if (!status) status = bid(&won, save_dir, token, self, err);
    }
    json_decref(self);
    LM_TRY(status);
    if (!won) return lm_refuse(err, "%s: other jobs keep taking its lease; use another --save_dir", save_dir);
    lease->token_folder = lm_path_join(lm_path_join(save_dir, LEASE_FOLDER).text, token);
    lm_remove_numbered(lm_path_join(save_dir, BID_PREFIX).text);
    return start_heartbeat(lease, timeout, err);
}

lm_status lm_lease_acquire(lm_lease *lease, const char *save_dir, double timeout, const lm_comm *comm, lm_error *err) {
    struct timespec now;
    lm_short_text token;
    clock_gettime(CLOCK_REALTIME, &now);
    snprintf(token.text, sizeof token.text, "%" PRIu64,
             lm_random_bits(lm_random_bits((uint64_t)getpid(), (uint64_t)now.tv_sec), (uint64_t)now.tv_nsec));
    lm_comm_broadcast(comm, &token, sizeof token, 0);
    LM_TRY(lm_agree(comm, comm->rank == 0 ? win(lease, save_dir, token.text, timeout, err) : LM_OK, err));
    lm_path detour = lm_path_of("/%s/%s/../..", LEASE_FOLDER, token.text);
    lease->folder = lm_path_join(save_dir, detour.text + 1);
    lm_log_hide(detour.text);
    lm_roll_call_open(lm_path_of("%s/%s/%s/%s", save_dir, LEASE_FOLDER, token.text, ROLL_CALL).text, comm);
    return LM_OK;
}

lm_status lm_lease_check(const lm_lease *lease, lm_status status, lm_error *err) {
    if (!lease->token_folder.text[0] || lm_path_exists(lease->token_folder.text) ||
        (errno != ENOENT && errno != ESTALE))
        return status;
    return lm_fail(err, "%s: another job has taken it over, or its %s was deleted, so this job writes nothing more",
                   save_dir_of(lease->token_folder.text).text, LEASE_FOLDER);
}

void lm_lease_release(lm_lease *lease) {
    if (lease->has_heartbeat) {
        pthread_mutex_lock(&lease->mutex);
        lease->has_heartbeat = false;
        pthread_cond_signal(&lease->released);
        pthread_mutex_unlock(&lease->mutex);
        pthread_join(lease->heartbeat_thread, NULL);
    }
    if (lease->token_folder.text[0]) {
        withdraw(lease->token_folder.text);
        rmdir(lm_path_folder(lease->token_folder.text).text);
    }
    *lease = (lm_lease){0};
}
