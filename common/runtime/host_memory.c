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

/* This returns the number after `key` in the first line that starts with it, or 0. */
static int64_t number_in_file(const char *folder, const char *name, const char *key) {
    int64_t number = 0;
    FILE *file = fopen(lm_path_join(folder, name).text, "re");
    for (char line[128]; file && fgets(line, sizeof line, file);) {
        if (strncmp(line, key, strlen(key)) != 0) continue;
        number = strtoll(line + strlen(key), NULL, 10);
        break;
    }
    if (file) fclose(file);
    return number;
}

typedef int64_t group_measure(const char *folder, bool is_v1);

/* cgroup v2 writes "max" where there is no limit. */
static int64_t limit_of_group(const char *folder, bool is_v1) {
    int64_t limit = number_in_file(folder, is_v1 ? "memory.limit_in_bytes" : "memory.max", "");
    return limit > 0 ? limit : INT64_MAX;
}

static int64_t spare_in_group(const char *folder, bool is_v1) {
    int64_t limit = limit_of_group(folder, is_v1);
    if (limit == INT64_MAX) return INT64_MAX;
    int64_t used = number_in_file(folder, is_v1 ? "memory.usage_in_bytes" : "memory.current", "");
    used -= number_in_file(folder, "memory.stat", is_v1 ? "total_active_file " : "active_file ");
    used -= number_in_file(folder, "memory.stat", is_v1 ? "total_inactive_file " : "inactive_file ");
    return limit / 20 * 19 - lm_max(0, used);
}

/* A container sees its own group at the top, and none of the folders on the way. */
static int64_t least_above(const char *hierarchy, char *group, group_measure *measure, bool is_v1) {
    int64_t least = INT64_MAX;
    for (char *end = group + strlen(group); end; end = strrchr(group, '/')) {
        *end = '\0';
        least = lm_min(least, measure(lm_path_of("%s%s", hierarchy, group).text, is_v1));
    }
    return least;
}

/* A line is number:controllers:group, and version 2 names no controllers. */
static int64_t least_over_groups(const char *root, group_measure *measure) {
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
        least = lm_min(least, least_above(hierarchy.text, group, measure, controllers[0]));
    }
    fclose(groups);
    return least;
}

int64_t lm_cgroup_memory_limit(const char *root) {
    return least_over_groups(root, limit_of_group);
}

int64_t lm_spare_host_memory(const char *root) {
    lm_path proc = lm_path_of("%s/proc", root);
    int64_t total = 1024 * number_in_file(proc.text, "meminfo", "MemTotal:");
    int64_t available = 1024 * number_in_file(proc.text, "meminfo", "MemAvailable:");
    return lm_min(available - total / 20, least_over_groups(root, spare_in_group));
}

int64_t lm_process_bytes(int threads, lm_dtype dtype, int ranks) {
    int64_t packers = lm_min(threads, MOST_PACKERS);
    int64_t scratch = dtype == LM_F32 ? threads * (int64_t)TILE_BYTES
                                      : threads * (int64_t)sizeof(lm_scratch) + (packers - 1) * KEPT_BYTES;
    return PROGRAM_BYTES + (ranks > 1 ? MESSAGE_BYTES : 0) + packers * PACKING_BYTES + scratch;
}
