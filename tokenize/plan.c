#include "tokenize/plan.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/launcher.h"
#include "common/base/log.h"
#include "common/documents/file_names.h"
#include "common/formats/table.h"
#include "common/formats/token_index.h"
#include "kernels/counts.h"
#include "tokenize/ownership.h"

#define HOW_TO_DIVIDE "if the others get the same ones, give --divide"

/* This reads a file of /proc whose items each end in NUL, and puts one more NUL in front. There are no items if it
 * cannot be read. */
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

/* A wrapper such as `time` or `apptainer exec` passes its arguments on. */
static bool parent_passed_arguments_on(void) {
    lm_text own = read_items(getpid(), "cmdline"), parent = read_items(getppid(), "cmdline");
    int64_t bytes = own.bytes > 1 ? own.bytes - 1 - (int64_t)strlen((const char *)own.data + 1) : 0;
    bool same = bytes <= parent.bytes &&
                memcmp(own.data + own.bytes - bytes, parent.data + parent.bytes - bytes, (size_t)bytes) == 0;
    free(own.data);
    free(parent.data);
    return same;
}

/* An inherited rank belongs to a script or a shell, which may run this alone, or with inputs of its own. */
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

/* Each input gets a name of its own in the output folder, whatever their order and however their paths are spelt.
 *   x.json.gz                          x
 *   en/x.json inside a given folder    en-x
 *   a/x.json and b/x.json              a-x and b-x, with as many folders as it takes
 *   x.json and x.txt                   x.json and x.txt */
typedef struct {
    const lm_listed_input *input;
    char *file;   /* This is the last part of the path. */
    char *folder; /* This is the rest of the path, which is absolute once it is resolved. */
    bool resolved;
    int folders; /* The name begins with this many folders. */
    bool keeps_suffixes;
    char **name;
} naming;

/* This returns the slash before the last `count` parts of `folder`, or its start if it has no more. */
static const char *last_folders(const char *folder, int count) {
    const char *at = folder + strlen(folder);
    while (count > 0 && at > folder)
        count -= *--at == '/';
    return at;
}

static void make_name(naming *n) {
    const char *folders = last_folders(n->folder, n->folders);
    folders += *folders == '/';
    free(*n->name);
    *n->name =
        lm_format("%s%s%s", folders, *folders ? "/" : "", n->keeps_suffixes ? n->file : lm_bare_name(n->file).text);
    for (char *slash = *n->name; (slash = strchr(slash, '/'));)
        *slash = '-';
}

/* Links that were met inside a given folder keep their own names. */
static void resolve(naming *n) {
    if (n->resolved) return;
    const char *inner = last_folders(n->folder, n->input->folder_depth);
    char *outer = realpath(lm_path_of("%.*s/", (int)(inner - n->folder), n->folder).text, NULL);
    char *folder = outer ? lm_format("%s%s", outer, inner) : lm_format("%s", n->folder);
    free(outer);
    free(n->folder);
    n->folder = folder;
    n->resolved = true;
}

static bool can_lengthen(const naming *n) {
    return last_folders(n->folder, n->folders) > n->folder;
}

static lm_status tell_apart(naming *group, int64_t count, lm_error *err) {
    bool one_folder = true, changed = false;
    for (naming *n = group; n < group + count; n++) {
        resolve(n);
        one_folder &= strcmp(n->folder, group->folder) == 0;
    }
    bool one_file = one_folder && strcmp(group[0].file, group[count - 1].file) == 0;
    for (naming *n = group; n < group + count && !one_file; n++) {
        bool lengthens = !one_folder && can_lengthen(n);
        changed |= lengthens || !n->keeps_suffixes;
        n->folders += lengthens;
        n->keeps_suffixes |= !lengthens;
        make_name(n);
    }
    if (changed) return LM_OK;
    return lm_refuse(err, "%s and %s would both become %s.bin; name a file only once, or rename one",
                     group[0].input->path, group[1].input->path, *group->name);
}

static int compare_namings(const void *left, const void *right) {
    const naming *a = left, *b = right;
    int order = strcmp(*a->name, *b->name);
    return order ? order : strcmp(a->file, b->file);
}

/* A longer name may meet another, so this goes round until none is shared. */
static lm_status make_distinct(naming *all, int64_t count, lm_error *err) {
    for (bool distinct = false; !distinct;) {
        distinct = true;
        qsort(all, (size_t)count, sizeof *all, compare_namings);
        for (int64_t first = 0, end; first < count; first = end) {
            for (end = first + 1; end < count && strcmp(*all[first].name, *all[end].name) == 0; end++)
                distinct = false;
            if (end > first + 1) LM_TRY(tell_apart(all + first, end - first, err));
        }
    }
    return LM_OK;
}

/* This sets names[i], without ".bin", for each input. The caller frees them in any case. */
static lm_status name_outputs(char **names, const lm_inputs *inputs, const char *stdin_name, lm_error *err) {
    naming *all = lm_alloc(inputs->count, sizeof *all);
    for (int64_t i = 0; i < inputs->count; i++) {
        const lm_listed_input *input = &inputs->items[i];
        const char *path = strcmp(input->path, "-") == 0 ? stdin_name : input->path;
        all[i] = (naming){input, lm_format("%s", lm_path_name(path).text), lm_format("%s", lm_path_folder(path).text),
                          .folders = input->folder_depth, .name = &names[i]};
        make_name(&all[i]);
    }
    lm_status status = make_distinct(all, inputs->count, err);
    for (int64_t i = 0; i < inputs->count; i++) {
        free(all[i].file);
        free(all[i].folder);
    }
    free(all);
    return status;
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
    lm_status status = name_outputs(names, inputs, stdin_name, err);
    for (int64_t i = 0; i < inputs->count; i++) {
        const lm_listed_input *input = &inputs->items[i];
        /* mpiexec feeds only the first rank. */
        int64_t owner = strcmp(input->path, "-") == 0 ? 0 : i % partition.count;
        bool is_shared = inputs->count < partition.count && partition.index % inputs->count == i && input->bytes >= 0 &&
                         lm_table_format_of_file(input->path) != LM_NOT_A_TABLE;
        if (owner == partition.index || is_shared)
            plan->files[plan->count++] =
                (lm_planned_file){input, lm_format("%s.bin", lm_path_join(folder, names[i]).text),
                                  .share = is_shared ? partition.index / inputs->count : 0,
                                  .shares = is_shared ? 1 + (partition.count - 1 - i) / inputs->count : 1};
        free(names[i]);
    }
    free(names);
    return status ? status : check_outputs(plan, inputs, err);
}

void lm_tokenize_plan_limit_shares(lm_tokenize_plan *plan) {
    int64_t kept = 0;
    for (lm_planned_file *file = plan->files; file < plan->files + plan->count; file++) {
        file->shares = lm_max(1, lm_min(file->shares, file->groups));
        if (file->share < file->shares)
            plan->files[kept++] = *file;
        else
            free(file->bin);
    }
    plan->count = kept;
}

void lm_tokenize_plan_free(lm_tokenize_plan *plan) {
    for (int64_t i = 0; i < plan->count; i++)
        free(plan->files[i].bin);
    free(plan->files);
    *plan = (lm_tokenize_plan){0};
}

void lm_text_counts_add(lm_text_counts *sum, const lm_text_counts *part) {
    sum->files += part->files;
    sum->documents += part->documents;
    sum->text_bytes += part->text_bytes;
    sum->tokens += part->tokens;
    lm_flaws_add(&sum->flaws, &part->flaws);
}
