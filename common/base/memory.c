#include "common/base/memory.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

static void *present(void *memory) {
    if (memory) return memory;
    fputs("lmsuite: error: out of memory; ask for more, or use fewer threads or smaller batches\n", stderr);
    _exit(LM_FAILED);
}

void *lm_alloc(int64_t count, size_t item_bytes) {
    return present(calloc(count > 0 ? (size_t)count : 1, item_bytes));
}

void *lm_alloc_table(size_t bytes, uint8_t fill) {
    const size_t huge_page = 2 << 20, alignment = bytes >= huge_page / 2 ? huge_page : 64;
    size_t rounded = (bytes + alignment - 1) / alignment * alignment;
    void *table = present(aligned_alloc(alignment, rounded));
    if (alignment == huge_page) madvise(table, rounded, MADV_HUGEPAGE);
    return memset(table, fill, bytes);
}

char *lm_format(const char *format, ...) {
    char *text = NULL;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    return present(length < 0 ? NULL : text);
}

void *lm_grow(void *items, int64_t *capacity, int64_t needed, size_t item_bytes) {
    if (items && needed <= *capacity) return items;
    int64_t doubled = *capacity < 8 ? 16 : 2 * *capacity;
    *capacity = needed > doubled ? needed : doubled;
    return present(reallocarray(items, (size_t)*capacity, item_bytes));
}

void lm_free_large(void *buffer) {
    void *volatile shrunk = realloc(buffer, 1); /* A compiler may otherwise fold the two calls into one free(). */
    free(shrunk ? shrunk : buffer);
}

int64_t lm_peak_resident_bytes(void) {
    /* VmHWM starts afresh at exec. ru_maxrss, the fallback, starts from the launcher's size. */
    int64_t kibibytes = 0;
    FILE *status = fopen("/proc/self/status", "re");
    for (char line[256]; status && !kibibytes && fgets(line, sizeof line, status);)
        if (strncmp(line, "VmHWM:", 6) == 0) kibibytes = strtoll(line + 6, NULL, 10);
    if (status) fclose(status);
    struct rusage usage;
    if (!kibibytes && getrusage(RUSAGE_SELF, &usage) == 0) kibibytes = usage.ru_maxrss;
    return kibibytes * 1024;
}
