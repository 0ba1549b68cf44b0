#include "train/checkpoint/claim.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/base/output.h"
#include "common/runtime/runtime.h"
#include "kernels/random.h"
#include "train/checkpoint/holder.h"
#include "train/checkpoint/signals.h"

static const char CLAIM[] = ".claim", BID_PREFIX[] = ".claim-", RECORD[] = "holder.json";
enum { POLL_MICROSECONDS = 20000, MOST_BIDS = 8 };

/* A holder may be on its way out, so it counts as alive only after this many beats, or seconds. */
enum { PROOF_OF_LIFE = 2 };
/* Clocks differ, so however old the last beat looks, a holder is watched for this many seconds. */
static const double LEAST_WATCH = 5;

/* The token's folder; empty if there is none. */
static lm_path find_held(const char *save_dir) {
    lm_path found = {0}, place = lm_path_join(save_dir, CLAIM);
    lm_path_list names;
    lm_list_folder(&names, place.text, NULL);
    if (names.count > 0) found = lm_path_join(place.text, names.items[0]);
    lm_path_list_free(&names);
    return found;
}

/* NaN once the claim is gone. NFS asks its server at an open, where a stat may answer from a cache. */
static double last_beat(const char *held) {
    struct stat info;
    int descriptor = open(held, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    bool known = descriptor >= 0 ? fstat(descriptor, &info) == 0 : lstat(held, &info) == 0;
    if (descriptor >= 0) close(descriptor);
    return known ? (double)info.st_mtim.tv_sec + 1e-9 * (double)info.st_mtim.tv_nsec : NAN;
}

typedef enum { GONE, SILENT, REQUEUED, BUSY, SIGNALLED } finding;

/* An earlier step of this very job is given the whole time-out to end. */
static finding watch(const char *held, const json_t *holder, const json_t *self, double timeout) {
    lm_kinship kinship = lm_holder_kinship(holder, self);
    double began = lm_now(), beat = last_beat(held), age = fmax(0, (double)time(NULL) - beat);
    double silent_at = began + fmax(timeout - age, fmin(timeout, LEAST_WATCH));
    bool said = false;
    for (int beats = 0;; usleep(POLL_MICROSECONDS)) {
        lm_life life = lm_holder_life(holder, self);
        double now = lm_now(), latest = last_beat(held);
        if (life == LM_DEAD || isnan(latest)) return GONE;
        if (kinship == LM_BEFORE_REQUEUE) return REQUEUED;
        if (latest != beat) {
            beats++;
            beat = latest;
            silent_at = now + timeout;
        }
        bool is_known_alive = life == LM_ALIVE && kinship == LM_OTHER_JOB;
        if (now >= silent_at && !is_known_alive) return SILENT;
        if (beats >= PROOF_OF_LIFE && (kinship == LM_OTHER_JOB || now - began >= timeout)) return BUSY;
        if (is_known_alive && now - began >= fmin(timeout, PROOF_OF_LIFE)) return BUSY;
        if (lm_signal_received()) return SIGNALLED;
        if (!said && !is_known_alive && now - began > PROOF_OF_LIFE + 1) {
            lm_log("waiting up to %s for the claim of %s to lapse", lm_duration_text(silent_at - now).text,
                   lm_holder_text(holder).text);
            said = true;
        }
    }
}

static lm_path bid_path(const char *save_dir, const char *token) {
    return lm_path_of("%s%s", lm_path_join(save_dir, BID_PREFIX).text, token);
}

static lm_path save_dir_of(const char *held) {
    return lm_path_folder(lm_path_folder(held).text);
}

/* By the token's name, so that of two successors neither can remove the other's claim, and by a rename, so that a kill
 * leaves no claim without its record. */
static bool withdraw(const char *held) {
    lm_path aside = bid_path(save_dir_of(held).text, lm_path_name(held).text);
    if (rename(held, aside.text) != 0) return errno == ENOENT;
    lm_remove_tree(aside.text);
    return true;
}

static lm_status outlast_holder(lm_claim *claim, const char *save_dir, const json_t *self, lm_error *err) {
    lm_path held = find_held(save_dir);
    if (!held.text[0]) return LM_OK;
    json_t *holder;
    lm_error unreadable;
    if (lm_json_load(&holder, lm_path_join(held.text, RECORD).text, 0, &unreadable)) holder = NULL;
    lm_path name = lm_holder_text(holder);
    finding found = watch(held.text, holder, self, lm_holder_timeout(holder, lm_holder_timeout(self, 0)));
    json_decref(holder);
    if (found == BUSY)
        return lm_refuse(err, "%s: is in use by %s; stop that job, or use another --save_dir", save_dir, name.text);
    if (found == SIGNALLED) {
        lm_log("stopped by %s while waiting for the claim of %s", lm_signal_name(lm_signal_received()), name.text);
        return LM_STOPPED;
    }
    if (found != GONE) {
        lm_log("taking %s over from %s, which %s", save_dir, name.text,
               found == SILENT ? "has fallen silent" : "was requeued");
        claim->ousted_live_job = true;
    }
    return withdraw(held.text) ? LM_OK : lm_write_failure(held.text, err);
}

/* A rename replaces only an empty folder, so one bid wins. The winner clears the others away, which they may notice
 * as any failure. */
static lm_status bid(bool *won, const char *save_dir, const char *token, const json_t *self, lm_error *err) {
    lm_path offer = bid_path(save_dir, token);
    lm_path own = lm_path_join(offer.text, token), place = lm_path_join(save_dir, CLAIM);
    lm_status status = lm_make_folders(own.text, err);
    if (!status) status = lm_json_save(lm_path_join(own.text, RECORD).text, self, err);
    if (!status && rename(offer.text, place.text) != 0) status = lm_write_failure(place.text, err);
    *won = lm_path_exists(lm_path_join(place.text, token).text);
    lm_remove_tree(offer.text);
    return *won || find_held(save_dir).text[0] ? LM_OK : status;
}

static void *beat_until_released(void *argument) {
    lm_claim *claim = argument;
    pthread_mutex_lock(&claim->mutex);
    while (claim->is_beating) {
        double next = lm_now() + claim->beat_seconds;
        struct timespec until = {(time_t)next, (long)(1e9 * (next - floor(next)))};
        if (pthread_cond_timedwait(&claim->released, &claim->mutex, &until) == ETIMEDOUT)
            utimensat(AT_FDCWD, claim->own.text, NULL, 0);
    }
    pthread_mutex_unlock(&claim->mutex);
    return NULL;
}

static lm_status start_beating(lm_claim *claim, double timeout, lm_error *err) {
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC); /* lm_now's */
    pthread_cond_init(&claim->released, &attributes);
    pthread_condattr_destroy(&attributes);
    pthread_mutex_init(&claim->mutex, NULL);
    claim->beat_seconds = fmin(1, timeout / 8);
    claim->is_beating = true;
    int code = pthread_create(&claim->heart, NULL, beat_until_released, claim);
    if (code == 0) return LM_OK;
    claim->is_beating = false;
    return lm_fail(err, "cannot start a thread: %s; raise the limit on processes", strerror(code));
}

static lm_status win(lm_claim *claim, const char *save_dir, const char *token, double timeout, lm_error *err) {
    json_t *self = lm_holder_of_self(save_dir, timeout);
    lm_status status = LM_OK;
    bool won = false;
    for (int bids = 0; bids < MOST_BIDS && !won && !status; bids++) {
        status = outlast_holder(claim, save_dir, self, err);
        if (!status) status = bid(&won, save_dir, token, self, err);
    }
    json_decref(self);
    LM_TRY(status);
    if (!won) return lm_refuse(err, "%s: other jobs keep claiming it; use another --save_dir", save_dir);
    claim->own = lm_path_join(lm_path_join(save_dir, CLAIM).text, token);
    lm_remove_numbered(lm_path_join(save_dir, BID_PREFIX).text);
    return start_beating(claim, timeout, err);
}

lm_status lm_claim_take(lm_claim *claim, const char *save_dir, double timeout, const lm_comm *comm, lm_error *err) {
    struct timespec now;
    lm_short_text token;
    clock_gettime(CLOCK_REALTIME, &now);
    snprintf(token.text, sizeof token.text, "%" PRIu64,
             lm_random_bits(lm_random_bits((uint64_t)getpid(), (uint64_t)now.tv_sec), (uint64_t)now.tv_nsec));
    lm_comm_broadcast(comm, &token, sizeof token, 0);
    LM_TRY(lm_agree(comm, comm->rank == 0 ? win(claim, save_dir, token.text, timeout, err) : LM_OK, err));
    lm_path detour = lm_path_of("/%s/%s/../..", CLAIM, token.text);
    claim->folder = lm_path_join(save_dir, detour.text + 1);
    lm_log_hide(detour.text);
    return LM_OK;
}

lm_status lm_claim_check(const lm_claim *claim, lm_status status, lm_error *err) {
    if (!claim->own.text[0] || lm_path_exists(claim->own.text) || (errno != ENOENT && errno != ESTALE)) return status;
    return lm_fail(err, "%s: another job has taken it over, or its %s was deleted, so this job writes nothing more",
                   save_dir_of(claim->own.text).text, CLAIM);
}

void lm_claim_release(lm_claim *claim) {
    if (claim->is_beating) {
        pthread_mutex_lock(&claim->mutex);
        claim->is_beating = false;
        pthread_cond_signal(&claim->released);
        pthread_mutex_unlock(&claim->mutex);
        pthread_join(claim->heart, NULL);
    }
    if (claim->own.text[0]) {
        withdraw(claim->own.text);
        rmdir(lm_path_folder(claim->own.text).text);
    }
    *claim = (lm_claim){0};
}
