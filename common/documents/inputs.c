#include "common/documents/inputs.h"

#include <errno.h>
#include <fts.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/files.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/documents/file_names.h"
#include "common/formats/table.h"

enum { NAMED_STRAYS = 8 };

static void add_input(lm_inputs *inputs, const char *path, const struct stat *info, int folder_depth) {
    inputs->items = lm_grow(inputs->items, &inputs->capacity, inputs->count + 1, sizeof *inputs->items);
    inputs->items[inputs->count++] = (lm_listed_input){
        lm_format("%s", path), S_ISREG(info->st_mode) ? info->st_size : -1, folder_depth, {info->st_dev, info->st_ino}};
}

static void add_stray(lm_inputs *inputs, const char *name) {
    if (inputs->stray_count++ > NAMED_STRAYS) return;
    char *before = inputs->stray_names;
    inputs->stray_names =
        before ? lm_format("%s, %s", before, inputs->stray_count > NAMED_STRAYS ? "..." : name) : lm_format("%s", name);
    free(before);
}

static int compare_names(const FTSENT **a, const FTSENT **b) {
    return strcmp((*a)->fts_name, (*b)->fts_name);
}

/* Such a folder may also hold the caches of datasets' map(), which are no part of the dataset. */
static lm_status add_saved_dataset(lm_inputs *inputs, const FTSENT *folder, lm_error *err) {
    lm_path_list paths = {0};
    lm_status status = lm_saved_dataset_files(&paths, folder->fts_path, err);
    for (int64_t i = 0; i < paths.count && !status; i++) {
        const char *path = paths.items[i];
        struct stat info;
        bool is_in_split = !lm_same_file(lm_path_folder(path).text, folder->fts_path);
        if (stat(path, &info) == 0)
            add_input(inputs, path, &info, folder->fts_level + is_in_split);
        else
            status = lm_read_failure(path, errno, err);
    }
    lm_path_list_free(&paths);
    return status;
}

static lm_status add_entry(lm_inputs *inputs, FTS *walk, FTSENT *entry, lm_error *err) {
    const char *name = entry->fts_name;
    int kind = entry->fts_info;
    if (entry->fts_level > 0 && name[0] == '.') {
        fts_set(walk, entry, FTS_SKIP);
    } else if (kind == FTS_D && lm_is_saved_dataset(entry->fts_path)) {
        fts_set(walk, entry, FTS_SKIP);
        return add_saved_dataset(inputs, entry, err);
    } else if (kind == FTS_D || kind == FTS_DP || kind == FTS_DC) {
        return LM_OK;
    } else if (kind == FTS_DEFAULT || (entry->fts_level > 0 && lm_is_stray_name(name))) {
        add_stray(inputs, name);
    } else if (kind == FTS_F) {
        add_input(inputs, entry->fts_path, entry->fts_statp, entry->fts_level - 1);
    } else {
        return lm_read_failure(entry->fts_path, kind == FTS_SLNONE ? ENOENT : entry->fts_errno, err);
    }
    return LM_OK;
}

/* Links are followed, since the Hugging Face cache is made of them. */
static lm_status add_folder(lm_inputs *inputs, const char *folder, lm_error *err) {
    int64_t had = inputs->count;
    FTS *walk = fts_open((char *[]){(char *)folder, NULL}, FTS_LOGICAL | FTS_NOCHDIR, compare_names);
    if (!walk) return lm_read_failure(folder, errno, err);
    lm_status status = LM_OK;
    for (FTSENT *entry; !status && (entry = fts_read(walk));)
        status = add_entry(inputs, walk, entry, err);
    if (!status && errno != 0) status = lm_read_failure(folder, errno, err);
    fts_close(walk);
    if (status || inputs->count > had) return status;
    return lm_refuse(err, "%s: the folder holds no data files; check the path, or name the files", folder);
}

static lm_status add_operand(lm_inputs *inputs, const char *path, lm_error *err) {
    struct stat info = {0};
    if (strcmp(path, "-") != 0 && stat(path, &info) != 0) return lm_read_failure(path, errno, err);
    if (S_ISDIR(info.st_mode)) return add_folder(inputs, path, err);
    add_input(inputs, path, &info, 0);
    return LM_OK;
}

lm_status lm_inputs_list(lm_inputs *inputs, const char *const *operands, int count, lm_error *err) {
    *inputs = (lm_inputs){0};
    for (int i = 0; i < count; i++)
        LM_TRY(add_operand(inputs, operands[i], err));
    if (count > 0) return LM_OK;
    struct stat info;
    if (fstat(STDIN_FILENO, &info) != 0 || !(S_ISFIFO(info.st_mode) || S_ISREG(info.st_mode)))
        return lm_refuse(err, "no input files; name them after the options, or '-' for standard input (see --help)");
    return add_operand(inputs, "-", err);
}

void lm_inputs_log_strays(const lm_inputs *inputs) {
    if (inputs->stray_count > 0)
        lm_log("files passed over by name: %" PRId64 " (%s); name one to read it", inputs->stray_count,
               inputs->stray_names);
}

void lm_inputs_free(lm_inputs *inputs) {
    for (int64_t i = 0; i < inputs->count; i++)
        free(inputs->items[i].path);
    free(inputs->items);
    free(inputs->stray_names);
    *inputs = (lm_inputs){0};
}
