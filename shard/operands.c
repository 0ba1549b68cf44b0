#include "shard/operands.h"

#include <errno.h>

#include "common/base/log.h"
#include "common/foreign/recognition.h"
#include "common/formats/dataset_handover.h"
#include "common/formats/megatron_index.h"
#include "common/formats/token_index.h"

/* A dataset that cannot be opened is known by its first shard, so that the damage is reported. */
static bool is_dataset(const char *index_path) {
    if (lm_h5_has_format(index_path, lm_dataset_format)) return true;
    return lm_path_exists(index_path) && !lm_path_exists(lm_token_paths_of(index_path).bin.text) &&
           lm_path_exists(lm_dataset_shard_path(index_path, 0).text);
}

bool lm_find_dataset_of_shard(lm_path *index_path, const char *path) {
    return lm_dataset_shard_number(index_path, path) >= 0 && !lm_path_exists(lm_token_paths_of(path).index.text) &&
           is_dataset(index_path->text);
}

/* An index whose .bin is gone is listed too: to pass it over would lose its documents in silence. */
static void classify(lm_path_list *files, lm_path_list *datasets, const char *path) {
    lm_path index;
    if (lm_ends_with(path, ".bin")) {
        if (!lm_find_dataset_of_shard(&index, path)) lm_path_list_add(files, path);
    } else if (lm_ends_with(path, ".idx")) {
        if (lm_megatron_is_index(path) && !lm_path_exists(lm_megatron_paths_of(path).bin.text))
            lm_path_list_add(files, path);
    } else if (is_dataset(path)) {
        lm_path_list_add(datasets, path);
    } else if (!lm_path_exists(lm_token_paths_of(path).bin.text) && lm_h5_has_format(path, lm_token_index_format)) {
        lm_path_list_add(files, path);
    }
}

/* A .npy file beside tables is some other data, such as their embeddings. */
static lm_status list_arrays_or_tables(lm_path_list *paths, const char *folder, const lm_path_list *names,
                                       lm_error *err) {
    int64_t before = paths->count;
    lm_status status = lm_list_tables(paths, folder, err);
    if (paths->count > before) return status;
    for (int64_t i = 0; i < names->count; i++)
        if (lm_ends_with(names->items[i], ".npy")) lm_path_list_add(paths, lm_path_join(folder, names->items[i]).text);
    return paths->count > before ? LM_OK : status;
}

static lm_status expand_folder(lm_path_list *paths, const char *folder, lm_folder_use use, lm_error *err) {
    lm_path_list names, datasets = {0};
    if (!lm_list_folder(&names, folder, "*")) return lm_read_failure(folder, errno, err);
    int64_t before = paths->count;
    for (int64_t i = 0; i < names.count; i++)
        if (lm_ends_with(names.items[i], ".bin") || lm_ends_with(names.items[i], ".h5") ||
            lm_ends_with(names.items[i], ".idx"))
            classify(paths, use == LM_ALL_DATA ? paths : &datasets, lm_path_join(folder, names.items[i]).text);

    lm_status status = LM_OK;
    if (paths->count == before && datasets.count == 1) lm_path_list_add(paths, datasets.items[0]);
    if (paths->count == before && datasets.count == 0 && use == LM_ONE_SOURCE)
        status = list_arrays_or_tables(paths, folder, &names, err);
    lm_path_list_free(&names);
    if (paths->count == before && !status)
        status = datasets.count ? lm_refuse(err, "%s: holds several datasets; name each that you want, as in %s",
                                            folder, datasets.items[0])
                                : lm_refuse(err, "%s: holds no .bin; name the folder that lm-tokenize wrote", folder);
    lm_path_list_free(&datasets);
    return status;
}

static lm_status expand_saved_dataset(lm_path_list *paths, const char *folder, lm_error *err) {
    if (lm_is_saved_dataset(lm_path_join(folder, "train").text))
        lm_log("taking the train split of %s; name another split by its folder", folder);
    return lm_list_tables(paths, folder, err);
}

static lm_status expand_name(lm_path_list *paths, const char *name, lm_folder_use use, lm_error *err) {
    if (use == LM_ONE_SOURCE && lm_is_saved_dataset(name)) return expand_saved_dataset(paths, name, err);
    if (lm_is_folder(name)) return expand_folder(paths, name, use, err);
    lm_path_list_add(paths, name);
    return LM_OK;
}

lm_status lm_expand_operand(lm_path_list *paths, const char *operand, lm_folder_use use, lm_error *err) {
    glob_t matches;
    if (!lm_match_pattern(&matches, operand)) return expand_name(paths, operand, use, err);
    lm_status status = LM_OK;
    for (size_t i = 0; i < matches.gl_pathc && !status; i++)
        status = expand_name(paths, matches.gl_pathv[i], use, err);
    globfree(&matches);
    return status;
}
