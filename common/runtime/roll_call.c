#include "common/runtime/roll_call.h"

#include <fcntl.h>
#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/memory.h"

static const char REPORT[] = "report";
enum { MOST_NAMED_HOSTS = 4 };

typedef struct {
    char text[HOST_NAME_MAX + 1];
} host_name;

/* The watchdog's threads may read this until the process ends, so it is never freed. */
static struct {
    atomic_bool is_open;
    lm_path folder;
    int rank, world_size;
    host_name *hosts; /* [world_size] */
} the;

void lm_roll_call_open(const char *folder, const lm_comm *comm) {
    if (comm->world_size == 1 || the.is_open) return;
    the.folder = lm_path_of("%s", folder);
    the.rank = comm->rank;
    the.world_size = comm->world_size;
    the.hosts = lm_alloc(comm->world_size, sizeof *the.hosts);
    gethostname(the.hosts[comm->rank].text, HOST_NAME_MAX);
    for (int rank = 0; rank < comm->world_size; rank++)
        lm_comm_broadcast(comm, &the.hosts[rank], sizeof *the.hosts, rank);
    the.is_open = true;
}

static lm_path answer_path(int rank) {
    return lm_path_of("%s/%d", the.folder.text, rank);
}

/* The file's size is 1 if the rank waits and else 0, which takes no block of a full disk. Its time is the file
 * server's, so the hosts' clocks need not agree. */
void lm_roll_call_answer(bool is_waiting) {
    if (!the.is_open) return;
    mkdir(the.folder.text, 0777);
    int descriptor = open(answer_path(the.rank).text, O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    if (descriptor < 0) return;
    if (ftruncate(descriptor, is_waiting) == 0) futimens(descriptor, NULL);
    close(descriptor);
}

typedef struct {
    double time; /* This is NaN if the rank has never answered. */
    bool is_waiting;
} answer;

/* NFS asks its server at an open, where a stat may answer from a cache. */
static answer read_answer(int rank) {
    struct stat info;
    int descriptor = open(answer_path(rank).text, O_RDONLY | O_CLOEXEC);
    bool exists = descriptor >= 0 && fstat(descriptor, &info) == 0;
    if (descriptor >= 0) close(descriptor);
    if (!exists) return (answer){NAN, false};
    return (answer){(double)info.st_mtim.tv_sec + 1e-9 * (double)info.st_mtim.tv_nsec, info.st_size > 0};
}

/* Neighbouring ranks on one host give its name once. */
static lm_path hosts_text(const int *ranks, int count) {
    lm_path text = lm_path_of("%s", the.hosts[ranks[0]].text);
    for (int i = 1, named = 1; i < count; i++) {
        const char *host = the.hosts[ranks[i]].text;
        if (strcmp(host, the.hosts[ranks[i - 1]].text) == 0) continue;
        if (named++ == MOST_NAMED_HOSTS) return lm_path_of("%s and more hosts", text.text);
        text = lm_path_of("%s, %s", text.text, host);
    }
    return text;
}

lm_path lm_roll_call_cause(double max_age) {
    lm_path cause = {0};
    double now = the.is_open ? read_answer(the.rank).time : NAN;
    if (isnan(now)) return cause;
    int *silent = lm_alloc(the.world_size, sizeof *silent), silent_count = 0, waiting_count = 0;
    for (int rank = 0; rank < the.world_size; rank++) {
        answer found = read_answer(rank);
        if (found.time >= now - max_age)
            waiting_count += found.is_waiting;
        else
            silent[silent_count++] = rank;
    }
    if (silent_count == 1)
        cause =
            lm_path_of("rank %d on %s is dead, frozen, cut off or far behind", silent[0], hosts_text(silent, 1).text);
    else if (silent_count > 1)
        cause = lm_path_of("%d ranks on %s are dead, frozen, cut off or far behind", silent_count,
                           hosts_text(silent, silent_count).text);
    else if (waiting_count == the.world_size)
        cause = lm_path_of("every rank is alive and waits, so the network has probably failed");
    free(silent);
    return cause;
}

/* The report is a symbolic link's target, so it appears whole, and the first rank to leave one wins. */
void lm_roll_call_leave_report(const char *report) {
    if (!the.is_open) return;
    int failed = symlink(report, lm_path_join(the.folder.text, REPORT).text);
    (void)failed;
}

lm_path lm_roll_call_find_report(const char *folder) {
    lm_path report = {0};
    return readlink(lm_path_join(folder, REPORT).text, report.text, PATH_MAX) > 0 ? report : (lm_path){0};
}
