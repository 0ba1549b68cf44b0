/* Preloaded into a program, this traces its calls on files and makes chosen ones go wrong.
 * tests/support/file_faults.py describes the variables that steer it. */
#undef _FILE_OFFSET_BITS /* HDF5 calls open and pwrite, and lmsuite their 64-bit names */
#undef _FORTIFY_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

/* The function that this library stands in front of. */
#define NEXT(name) (__extension__(__typeof__(name) *) dlsym(RTLD_NEXT, #name))

static const char *calls = "", *place = "", *action = "";
static long occurrence, amount;
static atomic_long seen;
static int trace = -1;

static const char *setting(const char *name, const char *fallback) {
    const char *value = getenv(name);
    return value ? value : fallback;
}

static void kill_later(long microseconds) {
    timer_t timer;
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGKILL};
    struct itimerspec when = {.it_value = {microseconds / 1000000, microseconds % 1000000 * 1000 + 1}};
    if (timer_create(CLOCK_MONOTONIC, &event, &timer) != 0 || timer_settime(timer, 0, &when, NULL) != 0) abort();
}

/* False, with errno set, if the call is to fail. */
static bool act(void) {
    if (strcmp(action, "kill") == 0) raise(SIGKILL);
    if (strcmp(action, "stop") == 0) raise(SIGSTOP);
    if (strcmp(action, "kill_later") == 0) kill_later(amount);
    while (strcmp(action, "hold") == 0 && NEXT(access)(setting("FILE_FAULT_GATE", ""), F_OK) != 0)
        usleep(1000);
    if (strncmp(action, "fail", strlen("fail")) != 0) return true;
    errno = (int)amount;
    return false;
}

__attribute__((constructor)) static void read_settings(void) {
    const char *own_rank = setting("PMI_RANK", setting("OMPI_COMM_WORLD_RANK", "0"));
    if (strcmp(setting("FILE_FAULT_RANK", own_rank), own_rank) != 0) return;
    calls = setting("FILE_FAULT_CALLS", "");
    place = setting("FILE_FAULT_PLACE", "");
    action = setting("FILE_FAULT_ACTION", "");
    occurrence = strtol(setting("FILE_FAULT_OCCURRENCE", "1"), NULL, 10);
    amount = strtol(setting("FILE_FAULT_AMOUNT", "0"), NULL, 10);
    const char *path = getenv("FILE_FAULT_TRACE");
    if (path) trace = NEXT(open)(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    if (occurrence == 0) act();
}

static bool is_struck(const char *call, const char *path) {
    if (!strstr(calls, call) || !strstr(path, place)) return false;
    if (trace >= 0) dprintf(trace, "%s %s\n", call, path);
    long number = ++seen;
    return number == occurrence || (number > occurrence && strcmp(action, "fail_from") == 0);
}

static bool is_struck_on(const char *call, int descriptor) {
    char link[64], path[PATH_MAX] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    return strstr(calls, call) && readlink(link, path, sizeof path - 1) > 0 && is_struck(call, path);
}

static bool passes(const char *call, const char *path) {
    return !is_struck(call, path) || act();
}

static bool passes_on(const char *call, int descriptor) {
    return !is_struck_on(call, descriptor) || act();
}

/* A write that is struck gets half of its bytes out first, unless it is to go on. */
static size_t torn(size_t bytes) {
    return strcmp(action, "kill") == 0 || strcmp(action, "fail") == 0 ? bytes / 2 : 0;
}

static int open_file(const char *path, int flags, va_list arguments) {
    bool has_mode = (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE;
    mode_t mode = has_mode ? va_arg(arguments, mode_t) : 0;
    return passes(flags & O_CREAT ? "create" : "open", path) ? NEXT(open64)(path, flags, mode) : -1;
}

static ssize_t write_at(int descriptor, const void *data, size_t bytes, off64_t offset) {
    if (is_struck_on("write", descriptor) && (NEXT(pwrite64)(descriptor, data, torn(bytes), offset) < 0 || !act()))
        return -1;
    return NEXT(pwrite64)(descriptor, data, bytes, offset);
}

static int control(int descriptor, int command, va_list arguments) {
    bool locks = command == F_SETLK || command == F_SETLKW || command == F_OFD_SETLK || command == F_OFD_SETLKW;
    void *argument = va_arg(arguments, void *);
    return !locks || passes_on("lock", descriptor) ? NEXT(fcntl)(descriptor, command, argument) : -1;
}

#define VARIADIC(name, type, body)                                                                                     \
    int name(type first, int second, ...) {                                                                            \
        va_list arguments;                                                                                             \
        va_start(arguments, second);                                                                                   \
        int result = body(first, second, arguments);                                                                   \
        va_end(arguments);                                                                                             \
        return result;                                                                                                 \
    }

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the headers' names are reserved
VARIADIC(open, const char *, open_file)
VARIADIC(open64, const char *, open_file)
VARIADIC(fcntl, int, control)
VARIADIC(fcntl64, int, control)

FILE *fopen64(const char *path, const char *mode) {
    return *mode != 'r' || passes("open", path) ? NEXT(fopen64)(path, mode) : NULL;
}

int scandir64(const char *path, struct dirent64 ***entries, int (*filter)(const struct dirent64 *),
              int (*order)(const struct dirent64 **, const struct dirent64 **)) {
    return passes("list", path) ? NEXT(scandir64)(path, entries, filter, order) : -1;
}

int access(const char *path, int mode) {
    return passes("stat", path) ? NEXT(access)(path, mode) : -1;
}

int stat64(const char *path, struct stat64 *info) {
    return passes("stat", path) ? NEXT(stat64)(path, info) : -1;
}

int flock(int descriptor, int operation) {
    return passes_on("lock", descriptor) ? NEXT(flock)(descriptor, operation) : -1;
}

ssize_t pread(int descriptor, void *data, size_t bytes, off_t offset) {
    return pread64(descriptor, data, bytes, offset);
}

ssize_t pread64(int descriptor, void *data, size_t bytes, off64_t offset) {
    return passes_on("read", descriptor) ? NEXT(pread64)(descriptor, data, bytes, offset) : -1;
}

ssize_t pwrite(int descriptor, const void *data, size_t bytes, off_t offset) {
    return write_at(descriptor, data, bytes, offset);
}

ssize_t pwrite64(int descriptor, const void *data, size_t bytes, off64_t offset) {
    return write_at(descriptor, data, bytes, offset);
}

ssize_t write(int descriptor, const void *data, size_t bytes) {
    if (is_struck_on("write", descriptor) && (NEXT(write)(descriptor, data, torn(bytes)) < 0 || !act())) return -1;
    return NEXT(write)(descriptor, data, bytes);
}

int fsync(int descriptor) {
    return passes_on("sync", descriptor) ? NEXT(fsync)(descriptor) : -1;
}

/* The descriptor is gone after a failure too. */
int close(int descriptor) {
    bool passed = (NEXT(fcntl)(descriptor, F_GETFL) & O_ACCMODE) == O_RDONLY || passes_on("close", descriptor);
    int code = errno, result = NEXT(close)(descriptor);
    if (!passed) errno = code;
    return passed ? result : -1;
}

int truncate64(const char *path, off64_t bytes) {
    return passes("truncate", path) ? NEXT(truncate64)(path, bytes) : -1;
}

int mkdir(const char *path, mode_t mode) {
    return passes("mkdir", path) ? NEXT(mkdir)(path, mode) : -1;
}

int rename(const char *from, const char *to) {
    return passes("rename", from) ? NEXT(rename)(from, to) : -1;
}

int unlink(const char *path) {
    return passes("remove", path) ? NEXT(unlink)(path) : -1;
}

int rmdir(const char *path) {
    return passes("remove", path) ? NEXT(rmdir)(path) : -1;
}

int remove(const char *path) {
    return passes("remove", path) ? NEXT(remove)(path) : -1;
}

int connect(int descriptor, __CONST_SOCKADDR_ARG address, socklen_t bytes) {
    int family = AF_UNIX;
    getsockopt(descriptor, SOL_SOCKET, SO_DOMAIN, &family, &(socklen_t){sizeof family});
    return family == AF_UNIX || passes("connect", "") ? NEXT(connect)(descriptor, address, bytes) : -1;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
