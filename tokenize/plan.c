#include "tokenize/plan.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/buffers.h"
#include "common/base/launcher.h"
#include "common/base/log.h"
#include "common/base/output.h"
#include "common/documents/reader.h"
#include "common/formats/token_index.h"
#include "kernels/counts.h"
#include "tokenize/output_names.h"
#include "tokenize/ownership.h"
#include "tokenize/threads.h"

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

static lm_status find_rank(lm_partition *partition, lm_error *err) {
    const lm_launcher *launcher = lm_launcher_find();
    *partition = (lm_partition){0, 1};
    if (!launcher) return LM_OK;
    *partition =
        (lm_partition){lm_number_in_environment(launcher->rank, -1), lm_number_in_environment(launcher->world_size, 0)};
    if (partition->index >= 0 && partition->index < partition->count) return LM_OK;
    return lm_refuse(err, "%s is not a number below %s; unset them, or give --task and --tasks", launcher->rank,
                     launcher->world_size);
}

static lm_status find_array_task(lm_partition *partition, lm_error *err) {
    int64_t id = lm_number_in_environment("SLURM_ARRAY_TASK_ID", -1),
            count = lm_number_in_environment("SLURM_ARRAY_TASK_COUNT", 0);
    int64_t first = lm_number_in_environment("SLURM_ARRAY_TASK_MIN", 0),
            step = lm_max(1, lm_number_in_environment("SLURM_ARRAY_TASK_STEP", 1));
    int64_t last = lm_number_in_environment("SLURM_ARRAY_TASK_MAX", first + (count - 1) * step);
    *partition = (lm_partition){0, 1};
    if (id < 0 || last < first) return LM_OK;
    *partition = (lm_partition){(id - first) / step, (last - first) / step + 1};
    if (id >= first && id <= last && (id - first) % step == 0 && (count == 0 || count == partition->count))
        return LM_OK;
    return lm_refuse(err,
                     "the job array's ids are no range, so a task cannot tell which files are its own; use a range "
                     "such as --array=0-7, which redoes nothing that is finished, or give --task and --tasks");
}

lm_status lm_partition_find(lm_partition *partition, bool has_common_inputs, int64_t files, lm_error *err) {
    lm_partition rank, task = {0, 1};
    LM_TRY(find_rank(&rank, err));
    if (has_common_inputs) {
        LM_TRY(find_array_task(&task, err));
    } else if (rank.count > 1 && is_rank_inherited(lm_launcher_find())) {
        if (files > 1) lm_log("a script started this rank, so it takes all of its inputs; " HOW_TO_DIVIDE);
        rank = (lm_partition){0, 1};
    } else if (rank.count > 1) {
        if (rank.index == 0)
            lm_log("%" PRId64 " ranks share out the inputs; if each has its own, give --tasks 1", rank.count);
    } else if (files > 1 && getenv("SLURM_ARRAY_TASK_ID")) {
        lm_log("this array task takes all of its inputs; " HOW_TO_DIVIDE);
    }
    *partition = (lm_partition){rank.index * task.count + task.index, rank.count * task.count, rank.index == 0};
    return LM_OK;
}

void lm_text_counts_add(lm_text_counts *sum, const lm_text_counts *part) {
    sum->files += part->files;
    sum->documents += part->documents;
    sum->text_bytes += part->text_bytes;
    sum->tokens += part->tokens;
    lm_flaws_add(&sum->flaws, &part->flaws);
}

static int compare_identities(const void *left, const void *right) {
    const lm_file_identity *a = left, *b = right;
    if (a->device != b->device) return a->device < b->device ? -1 : 1;
    return (a->inode > b->inode) - (a->inode < b->inode);
}

static lm_status check_output(const lm_planned_file *file, const lm_file_identity *sorted_inputs, int64_t count,
                              lm_error *err) {
    lm_token_paths paths = lm_token_paths_of(file->bin);
    const char *const both[] = {paths.bin.text, paths.index.text};
    for (int i = 0; i < LM_COUNT_OF(both); i++) {
        struct stat info;
        if (stat(both[i], &info) == 0 && bsearch(&(lm_file_identity){info.st_dev, info.st_ino}, sorted_inputs,
                                                 (size_t)count, sizeof *sorted_inputs, compare_identities))
            return lm_refuse(err, "%s: is an input, and the output of %s would overwrite it; choose another --output",
                             both[i], file->input->path);
    }
    return lm_check_index_replaceable(file, err);
}

static lm_status check_outputs(const lm_tokenize_plan *plan, const lm_inputs *inputs, lm_error *err) {
    lm_file_identity *sorted = lm_alloc(inputs->count, sizeof *sorted);
    for (int64_t i = 0; i < inputs->count; i++)
        sorted[i] = inputs->items[i].identity;
    qsort(sorted, (size_t)inputs->count, sizeof *sorted, compare_identities);
    lm_status status = LM_OK;
    for (int64_t i = 0; i < plan->count && !status; i++)
        status = check_output(&plan->files[i], sorted, inputs->count, err);
    free(sorted);
    return status;
}

lm_status lm_tokenize_plan_make(lm_tokenize_plan *plan, const lm_inputs *inputs, lm_partition partition,
                                const char *folder, const char *stdin_name, lm_error *err) {
    *plan = (lm_tokenize_plan){folder, lm_alloc(inputs->count, sizeof *plan->files)};
    char **names = lm_alloc(inputs->count, sizeof *names);
    lm_status status = lm_name_outputs(names, inputs, stdin_name, err);
    for (int64_t i = 0; i < inputs->count; i++) {
        const lm_listed_input *input = &inputs->items[i];
        int64_t owner = strcmp(input->path, "-") == 0 ? 0 : i % partition.count; /* mpiexec feeds only the first rank */
        if (owner == partition.index)
            plan->files[plan->count++] =
                (lm_planned_file){input, lm_format("%s.bin", lm_path_join(folder, names[i]).text)};
        free(names[i]);
    }
    free(names);
    return status ? status : check_outputs(plan, inputs, err);
}

typedef struct {
    lm_tokenize_plan *plan;
    const lm_reading *reading;
} sniffing;

static lm_status sniff_file(void *context, int64_t number, lm_error *err) {
    const sniffing *job = context;
    lm_planned_file *file = &job->plan->files[number];
    if (file->input->bytes < 0) return LM_OK;
    lm_reader reader;
    lm_status status = lm_reader_open(&reader, file->input->path, job->reading, err);
    file->form = reader.framer.form;
    lm_reader_close(&reader);
    return status == LM_BAD_INPUT && job->reading->skip_bad ? LM_OK : status;
}

lm_status lm_tokenize_plan_sniff(lm_tokenize_plan *plan, const lm_reading *reading, int threads, lm_error *err) {
    return lm_for_each_file(threads, plan->count, sniff_file, &(sniffing){plan, reading}, NULL, err);
}

void lm_tokenize_plan_free(lm_tokenize_plan *plan) {
    for (int64_t i = 0; i < plan->count; i++)
        free(plan->files[i].bin);
    free(plan->files);
    *plan = (lm_tokenize_plan){0};
}
