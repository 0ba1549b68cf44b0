/* Preloaded into a program, this makes things happen to a rank at chosen calls. tests/support/rank_faults.py lists the
 * events and the actions. LMSUITE_RANK_FAULTS holds rules of five words: rank, event, occurrence, action, amount.
 * If LMSUITE_FIRED_FAULTS names a folder, each rule that fires makes a folder in it, named by the rule's index. */
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <math.h>
#include <mpi.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum { MAX_RULES = 16, EVERY = -1 };

typedef struct {
    const char *event, *action;
    long index, occurrence, seen, amount;
} rule;

static rule rules[MAX_RULES];
static int rule_count;
static atomic_long clock_lead, haste = 1;
static struct timespec halted_at;
static bool has_read = true; /* since the last totals */
static bool is_checked;      /* The start-up check has reached its last part, the all-reduce. */
static bool has_stepped;     /* The totals of a step have been summed. */
static bool is_open;         /* the first rank's run: it has looked at its metrics */

/* The function that this library stands in front of. */
#define NEXT(name) (__extension__(__typeof__(name) *) dlsym(RTLD_NEXT, #name))

static void borrow_memory(size_t bytes) {
    munmap(mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0), bytes);
}

/* A delay is also reported on stderr, so that a test can tell between which lines of the log it happened. */
static void act(const rule *r) {
    const char *fired = getenv("LMSUITE_FIRED_FAULTS");
    char marker[4096];
    if (fired && snprintf(marker, sizeof marker, "%s/%ld", fired, r->index) > 0) mkdir(marker, 0777);
    if (strcmp(r->action, "sleep") == 0 || strcmp(r->action, "last") == 0)
        fprintf(stderr, "rank_faults: %s %ld at %s\n", r->action, r->amount, r->event);
    if (strcmp(r->action, "signal") == 0) kill(getpid(), (int)r->amount);
    if (strcmp(r->action, "sleep") == 0) sleep((unsigned)r->amount);
    if (strcmp(r->action, "last") == 0) clock_lead += r->amount;
    if (strcmp(r->action, "halt_clock") == 0) clock_gettime(CLOCK_MONOTONIC, &halted_at);
    if (strcmp(r->action, "hurry") == 0) haste = r->amount;
    if (strcmp(r->action, "mpi_error") == 0) MPI_Comm_call_errhandler(MPI_COMM_WORLD, MPI_ERR_OTHER);
    if (strcmp(r->action, "borrow") == 0) borrow_memory((size_t)r->amount);
    while (strcmp(r->action, "hang") == 0)
        pause();
}

/* Whether the call is to be spoilt. */
static bool happens(const char *event) {
    bool spoils = false;
    for (rule *r = rules; r < rules + rule_count; r++) {
        if (strcmp(r->event, event) != 0 || (++r->seen != r->occurrence && r->occurrence != EVERY)) continue;
        act(r);
        spoils |= strcmp(r->action, "spoil") == 0;
    }
    return spoils;
}

static long next_number(char **words) {
    return strtol(strsep(words, " "), NULL, 10);
}

__attribute__((constructor)) static void read_rules(void) {
    static char text[1024];
    const char *given = getenv("LMSUITE_RANK_FAULTS"), *own = getenv("PMI_RANK");
    if (!own) own = getenv("OMPI_COMM_WORLD_RANK");
    snprintf(text, sizeof text, "%s", given ? given : "");
    long index = 0;
    for (char *words = text; words && *words && rule_count < MAX_RULES;) {
        long rank = next_number(&words);
        rule *r = &rules[rule_count];
        r->index = index++;
        r->event = strsep(&words, " ");
        r->occurrence = next_number(&words);
        r->action = strsep(&words, " ");
        r->amount = next_number(&words);
        rule_count += rank == EVERY || rank == (own ? strtol(own, NULL, 10) : 0);
    }
    happens("load");
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the headers' names are reserved, or differ by MPI
int clock_gettime(clockid_t clock, struct timespec *time) {
    static __typeof__(clock_gettime) *next;
    if (!next) next = NEXT(clock_gettime);
    int result = next(clock, time);
    if (clock == CLOCK_MONOTONIC && halted_at.tv_sec) *time = halted_at;
    if (clock == CLOCK_MONOTONIC) time->tv_sec += clock_lead;
    return result;
}

int stat64(const char *path, struct stat64 *info) {
    is_open |= strstr(path, "metrics.jsonl") != NULL;
    return NEXT(stat64)(path, info);
}

int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*body)(void *), void *argument) {
    if (gettid() == getpid() && has_stepped && happens("thread")) return EAGAIN;
    return NEXT(pthread_create)(thread, attributes, body, argument);
}

int nanosleep(const struct timespec *time, struct timespec *left) {
    return NEXT(nanosleep)(&(struct timespec){time->tv_sec, time->tv_nsec / haste}, left);
}

static void find_path(char path[PATH_MAX], int descriptor) {
    char link[64];
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    ssize_t length = readlink(link, path, PATH_MAX - 1);
    path[length > 0 ? length : 0] = '\0';
}

int fsync(int descriptor) {
    char path[PATH_MAX], event[64];
    happens("sync");
    find_path(path, descriptor);
    const char *checkpoint = strstr(path, "model_");
    if (checkpoint && snprintf(event, sizeof event, "sync_%ld", strtol(checkpoint + strlen("model_"), NULL, 10)) > 0)
        happens(event);
    return NEXT(fsync)(descriptor);
}

int rename(const char *from, const char *to) {
    const char *name = strrchr(to, '/');
    if (name && strncmp(name, "/model_", strlen("/model_")) == 0) happens("publish");
    return NEXT(rename)(from, to);
}

ssize_t pread64(int descriptor, void *data, size_t bytes, off64_t offset) {
    char path[PATH_MAX];
    find_path(path, descriptor);
    bool is_tokens = strstr(path, ".bin");
    if (is_tokens && !has_read) happens("next_read");
    has_read |= is_tokens;
    if (is_tokens && happens(is_open && strstr(path, "validation.bin") ? "scoring" : "data")) {
        errno = EIO;
        return -1;
    }
    return NEXT(pread64)(descriptor, data, bytes, offset);
}

/* LAPACK's, with the length of the string last. */
void dsytrd_(char *half, int *side, double *a, int *stride, double *diagonal, double *beside, double *tau, double *work,
             int *work_length, int *info, size_t half_length);

void dsytrd_(char *half, int *side, double *a, int *stride, double *diagonal, double *beside, double *tau, double *work,
             int *work_length, int *info, size_t half_length) {
    if (is_checked) happens("svd");
    NEXT(dsytrd_)(half, side, a, stride, diagonal, beside, tau, work, work_length, info, half_length);
}

int MPI_Init_thread(int *argc, char ***argv, int required, int *provided) {
    return PMPI_Init_thread(argc, argv, happens("init") ? MPI_THREAD_SINGLE : required, provided);
}

int MPI_Finalize(void) {
    happens("finalize");
    return PMPI_Finalize();
}

int MPI_Abort(MPI_Comm communicator, int status) {
    happens("abort");
    return PMPI_Abort(communicator, status);
}

int MPI_Iallreduce(const void *from, void *to, int count, MPI_Datatype type, MPI_Op operation, MPI_Comm communicator,
                   MPI_Request *request) {
    happens("all_reduce");
    if (type == MPI_FLOAT) {
        if (happens(is_checked ? "gradient" : "check")) *(float *)to = NAN;
        is_checked = true;
    }
    if (type == MPI_DOUBLE && operation == MPI_SUM && count > 2) {
        if (happens("totals")) *(double *)to = NAN;
        has_read = false;
        has_stepped = true;
    }
    return PMPI_Iallreduce(from, to, count, type, operation, communicator, request);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
