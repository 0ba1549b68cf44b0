#include "shard/destination.h"

#include <string.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/formats/dataset_handover.h"

static lm_status check_spares_inputs(const char *path, const lm_shard_inputs *inputs, lm_error *err) {
    const char *input = lm_shard_inputs_find(inputs, path);
    return input ? lm_refuse(err, "%s: would overwrite the input %s; choose another --output", path, input) : LM_OK;
}

lm_status lm_check_destination(const char *index_path, int64_t shards, const lm_shard_inputs *inputs, lm_error *err) {
    LM_TRY(check_spares_inputs(index_path, inputs, err));
    /* Past the new shards lie those of an older dataset, which are removed. */
    for (int64_t shard = 0;; shard++) {
        lm_path path = lm_dataset_shard_path(index_path, shard);
        if (shard >= shards && !lm_path_exists(path.text)) break;
        LM_TRY(check_spares_inputs(path.text, inputs, err));
    }
    LM_TRY(lm_dataset_check_index_replaceable(index_path, err));
    LM_TRY(lm_dataset_tidy_up(index_path, err));
    return lm_dataset_check_replaceable(index_path, shards, err);
}

lm_status lm_check_free_space(const char *index_path, int64_t bytes, int64_t temporary, lm_error *err) {
    lm_path folder = lm_path_folder(index_path);
    struct statvfs disk;
    /* Some file systems give no size. A write that fails there is still cleaned up after. */
    if (statvfs(folder.text, &disk) != 0 || disk.f_blocks == 0) return LM_OK;
    double free_bytes = (double)disk.f_bavail * (double)disk.f_frsize;
    if ((double)bytes <= free_bytes) return LM_OK;
    return lm_fail(err,
                   "%s: needs %s of free space, %s of it for temporary files, but %s has %s; free some space or "
                   "choose another place",
                   index_path, lm_bytes_text((double)bytes).text, lm_bytes_text((double)temporary).text, folder.text,
                   lm_bytes_text(free_bytes).text);
}

int lm_count_missing_folders(const char *index_path) {
    int count = 0;
    for (lm_path folder = lm_path_folder(index_path); !lm_path_exists(folder.text) && strcmp(folder.text, ".") != 0;
         folder = lm_path_folder(folder.text))
        count++;
    return count;
}

void lm_remove_made_folders(const char *index_path, int count) {
    for (lm_path folder = lm_path_folder(index_path); count-- > 0; folder = lm_path_folder(folder.text))
        rmdir(folder.text);
}
