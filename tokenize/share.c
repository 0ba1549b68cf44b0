#include "tokenize/share.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/base/buffers.h"
#include "common/base/launcher.h"
#include "common/base/log.h"
#include "common/base/output.h"
#include "kernels/counts.h"

#define HOW_TO_DIVIDE "if the others get the same ones, give --divide"

/* A file of /proc whose items each end in NUL, with one more NUL in front. It has no items if it cannot be read. */
static lm_text read_items(pid_t process, const char *name) {
    lm_text items = {0};
    lm_text_append(&items, "", 1);
    FILE *file = fopen(lm_path_of("/proc/%d/%s", (int)process, name).text, "re");
    while (file && !feof(file) && !ferror(file))
        items.bytes += (int64_t)fread(lm_text_reserve(&items, BUFSIZ), 1, BUFSIZ, file);
    if (file) fclose(file);
    return items;
}

static bool parent_has_same(const char *variable) {
    lm_text environment = read_items(getppid(), "environ");
    lm_path item = lm_path_of(" %s=%s", variable, getenv(variable));
    size_t bytes = strlen(item.text) + 1;
    item.text[0] = '\0';
    bool has = memmem(environment.data, (size_t)environment.bytes, item.text, bytes);
    free(environment.data);
    return has;
}

/* As `time` or `apptainer exec` does. */
static bool parent_passed_arguments_on(void) {
    lm_text own = read_items(getpid(), "cmdline"), parent = read_items(getppid(), "cmdline");
    int64_t bytes = own.bytes > 1 ? own.bytes - 1 - (int64_t)strlen((const char *)own.data + 1) : 0;
    bool same = bytes <= parent.bytes &&
                memcmp(own.data + own.bytes - bytes, parent.data + parent.bytes - bytes, (size_t)bytes) == 0;
    free(own.data);
    free(parent.data);
    return same;
}

/* Then the launcher's rank is a script or a shell, which may run this alone, or with inputs of its own. */
static bool is_rank_inherited(const lm_launcher *launcher) {
    return parent_has_same(launcher->rank) && parent_has_same(launcher->world_size) && !parent_passed_arguments_on();
}

static lm_status find_rank(lm_share *share, lm_error *err) {
    const lm_launcher *launcher = lm_launcher_find();
    *share = (lm_share){0, 1};
    if (!launcher) return LM_OK;
    *share =
        (lm_share){lm_number_in_environment(launcher->rank, -1), lm_number_in_environment(launcher->world_size, 0)};
    if (share->index >= 0 && share->index < share->count) return LM_OK;
    return lm_refuse(err, "%s is not a number below %s; unset them, or give --task and --tasks", launcher->rank,
                     launcher->world_size);
}

static lm_status find_array_task(lm_share *share, lm_error *err) {
    int64_t id = lm_number_in_environment("SLURM_ARRAY_TASK_ID", -1),
            count = lm_number_in_environment("SLURM_ARRAY_TASK_COUNT", 0);
    int64_t first = lm_number_in_environment("SLURM_ARRAY_TASK_MIN", 0),
            step = lm_max(1, lm_number_in_environment("SLURM_ARRAY_TASK_STEP", 1));
    int64_t last = lm_number_in_environment("SLURM_ARRAY_TASK_MAX", first + (count - 1) * step);
    *share = (lm_share){0, 1};
    if (id < 0 || last < first) return LM_OK;
    *share = (lm_share){(id - first) / step, (last - first) / step + 1};
    if (id >= first && id <= last && (id - first) % step == 0 && (count == 0 || count == share->count)) return LM_OK;
    return lm_refuse(err, "the job array's ids are no range, so a task cannot tell its share of the files; use a range "
                          "such as --array=0-7, which redoes nothing that is finished, or give --task and --tasks");
}

lm_status lm_share_find(lm_share *share, bool has_common_inputs, int64_t files, lm_error *err) {
    lm_share rank, task = {0, 1};
    LM_TRY(find_rank(&rank, err));
    if (has_common_inputs) {
        LM_TRY(find_array_task(&task, err));
    } else if (rank.count > 1 && is_rank_inherited(lm_launcher_find())) {
        if (files > 1) lm_log("a script started this rank, so it takes all of its inputs; " HOW_TO_DIVIDE);
        rank = (lm_share){0, 1};
    } else if (rank.count > 1) {
        if (rank.index == 0)
            lm_log("%" PRId64 " ranks share out the inputs; if each has its own, give --tasks 1", rank.count);
    } else if (files > 1 && getenv("SLURM_ARRAY_TASK_ID")) {
        lm_log("this array task takes all of its inputs; " HOW_TO_DIVIDE);
    }
    *share = (lm_share){rank.index * task.count + task.index, rank.count * task.count, rank.index == 0};
    return LM_OK;
}
