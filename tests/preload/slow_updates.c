/* Preloaded into lm-train, this makes each line of metrics wait while the working directory has a file named `slow`.
 * A run of a few seconds then lasts for minutes, and uses no CPU, until the test has done with it. */
#include <dlfcn.h>
#include <string.h>
#include <unistd.h>

enum { PAUSE_MICROSECONDS = 250000 };
static const char LINE_START[] = "{\"update_step\"";

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): the header's names are reserved */
ssize_t write(int descriptor, const void *bytes, size_t count) {
    size_t length = sizeof LINE_START - 1;
    if (count > length && memcmp(bytes, LINE_START, length) == 0 && access("slow", F_OK) == 0)
        usleep(PAUSE_MICROSECONDS);
    return (__extension__(__typeof__(write) *) dlsym(RTLD_NEXT, "write"))(descriptor, bytes, count);
}
