#include "common/runtime/host_memory.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/files.h"
#include "kernels/cpu/scratch.h"

enum {
    PROGRAM_BYTES = 44 << 20, /* This includes one checkpoint buffer. */
    MESSAGE_BYTES = 10 << 20, /* These are MPI's buffers and a second checkpoint buffer. */
    PACKING_BYTES = 3 << 20,  /* The GEMM library packs operands into this much for each thread. */
    TILE_BYTES = 2 << 20,     /* In fp32, attention touches only this huge page of a thread's scratch. */
    /* In 16 bits the library gets many small matmuls, and each further thread's heap keeps some of their buffers. */
    KEPT_BYTES = 8 << 20,
    MOST_PACKERS = 4, /* More threads have smaller tiles, and together pack no more. */
};

/* cgroup v2 writes "max" where there is no limit. */
static int64_t limit_in_file(const char *path) {
    char text[32];
    FILE *file = fopen(path, "re");
    if (!file) return INT64_MAX;
    int64_t limit = fgets(text, sizeof text, file) ? strtoll(text, NULL, 10) : 0;
    fclose(file);
    return limit > 0 ? limit : INT64_MAX;
}

/* A container sees its own group at the top, and none of the folders on the way. */
static int64_t least_limit_above(const char *hierarchy, char *group, const char *name) {
    int64_t least = INT64_MAX;
    for (char *end = group + strlen(group); end; end = strrchr(group, '/')) {
        *end = '\0';
        least = lm_min(least, limit_in_file(lm_path_of("%s%s/%s", hierarchy, group, name).text));
    }
    return least;
}

/* A line is number:controllers:group, and version 2 names no controllers. */
int64_t lm_cgroup_memory_limit(const char *root) {
    int64_t least = INT64_MAX;
    FILE *groups = fopen(lm_path_of("%s/proc/self/cgroup", root).text, "re");
    if (!groups) return least;
    for (lm_path line; fgets(line.text, sizeof line.text, groups);) {
        char *rest = line.text;
        strsep(&rest, ":");
        const char *controllers = strsep(&rest, ":");
        char *group = strsep(&rest, "\n");
        if (!group || (controllers[0] && !strstr(controllers, "memory"))) continue;
        lm_path hierarchy = lm_path_of("%s/sys/fs/cgroup/%s", root, controllers);
        least = lm_min(
            least, least_limit_above(hierarchy.text, group, controllers[0] ? "memory.limit_in_bytes" : "memory.max"));
    }
    fclose(groups);
    return least;
}

int64_t lm_process_bytes(int threads, lm_dtype dtype, int ranks) {
    int64_t packers = lm_min(threads, MOST_PACKERS);
    int64_t scratch = dtype == LM_F32 ? threads * (int64_t)TILE_BYTES
                                      : threads * (int64_t)sizeof(lm_scratch) + (packers - 1) * KEPT_BYTES;
    return PROGRAM_BYTES + (ranks > 1 ? MESSAGE_BYTES : 0) + packers * PACKING_BYTES + scratch;
}
