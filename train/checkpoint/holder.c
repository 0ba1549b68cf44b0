#include "train/checkpoint/holder.h"

#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static const char HOST[] = "host", PID[] = "pid", PID_SPACE[] = "pid_space", STARTED[] = "started";
static const char CLUSTER[] = "slurm_cluster", JOB[] = "slurm_job", RESTARTS[] = "slurm_restarts";
static const char FOLDER[] = "folder", TIMEOUT[] = "timeout";

/* The caller frees it. NULL if it cannot be read. */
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
    int64_t started; /* in clock ticks since the boot */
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

json_t *lm_holder_of_self(const char *save_dir, double timeout) {
    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, sizeof host - 1);
    const char *restarts = getenv("SLURM_RESTART_COUNT");
    return json_pack("{s:o, s:i, s:o?, s:I, s:o?, s:o?, s:I, s:o?, s:f}", HOST, lm_json_string(host), PID,
                     (int)getpid(), PID_SPACE, pid_space(), STARTED, (json_int_t)look_up(getpid()).started, CLUSTER,
                     variable("SLURM_CLUSTER_NAME"), JOB, variable("SLURM_JOB_ID"), RESTARTS,
                     (json_int_t)(restarts ? strtoll(restarts, NULL, 10) : 0), FOLDER, folder_identity(save_dir),
                     TIMEOUT, timeout);
}

static int64_t number(const json_t *holder, const char *key) {
    return json_integer_value(json_object_get(holder, key));
}

static const char *text_of(const json_t *holder, const char *key) {
    return json_string_value(json_object_get(holder, key));
}

static bool agree_on(const json_t *a, const json_t *b, const char *key) {
    return json_equal(json_object_get(a, key), json_object_get(b, key));
}

lm_path lm_holder_text(const json_t *holder) {
    const char *host = text_of(holder, HOST), *job = text_of(holder, JOB);
    if (!host) return lm_path_of("an unknown process");
    return lm_path_of("process %" PRId64 " on %s%s%s", number(holder, PID), host, job ? ", of SLURM job " : "",
                      job ? job : "");
}

double lm_holder_timeout(const json_t *holder, double fallback) {
    double timeout = json_number_value(json_object_get(holder, TIMEOUT));
    return timeout > 0 ? timeout : fallback;
}

lm_life lm_holder_life(const json_t *holder, const json_t *self) {
    int64_t pid = number(holder, PID);
    bool is_here = text_of(self, PID_SPACE) && agree_on(holder, self, PID_SPACE) && agree_on(holder, self, HOST);
    if (!is_here || pid <= 0 || pid > INT_MAX) return LM_LIFE_UNKNOWN;
    if (kill((pid_t)pid, 0) != 0 && errno == ESRCH) return LM_DEAD;
    process found = look_up(pid); /* /proc may hide another user's */
    if (!found.is_known) return LM_LIFE_UNKNOWN;
    if (found.is_exiting || found.started != number(holder, STARTED)) return LM_DEAD;
    return agree_on(holder, self, FOLDER) ? LM_ALIVE : LM_LIFE_UNKNOWN;
}

lm_kinship lm_holder_kinship(const json_t *holder, const json_t *self) {
    bool same_job = text_of(self, JOB) && agree_on(holder, self, JOB) && agree_on(holder, self, CLUSTER);
    if (!same_job || number(holder, RESTARTS) > number(self, RESTARTS)) return LM_OTHER_JOB;
    return number(holder, RESTARTS) < number(self, RESTARTS) ? LM_BEFORE_REQUEUE : LM_SAME_JOB;
}
