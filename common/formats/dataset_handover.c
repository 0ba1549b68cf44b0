#include "common/formats/dataset_handover.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/memory.h"
#include "common/base/ownership.h"
#include "kernels/counts.h"
#include "kernels/random.h"

lm_path lm_dataset_shard_path(const char *index_path, int64_t shard) {
    int stem = (int)strlen(index_path) - (lm_ends_with(index_path, ".h5") ? 3 : 0);
    return lm_path_of("%.*s-%05" PRId64 ".bin", stem, index_path, shard);
}

int64_t lm_dataset_shard_number(lm_path *index_path, const char *path) {
    const char *dash = strrchr(path, '-');
    if (!dash) return -1;
    int64_t number = strtoll(dash + 1, NULL, 10);
    *index_path = lm_path_of("%.*s.h5", (int)(dash - path), path);
    return strcmp(lm_dataset_shard_path(index_path->text, number).text, path) == 0 ? number : -1;
}

static lm_path staging_stem(const char *index_path) {
    return lm_path_of("%s.shards", index_path);
}

lm_path lm_dataset_staging_folder(const char *index_path) {
    return lm_temporary_path(staging_stem(index_path).text);
}

static lm_path incoming_stem(const char *index_path) {
    return lm_path_of("%s.incoming-", index_path);
}

static lm_path incoming_folder(const char *index_path, const lm_shard_list *shards) {
    uint64_t hash = 0;
    for (int64_t i = 0; i < shards->count; i++)
        hash = lm_random_bits(hash, shards->items[i].file.checksum ^ shards->items[i].file.fingerprint);
    return lm_path_of("%s%" PRIu64, incoming_stem(index_path).text, hash);
}

void lm_dataset_locate_shards(lm_shard_list *shards, const char *index_path) {
    lm_path incoming = incoming_folder(index_path, shards), folder = lm_path_folder(index_path);
    bool under_way = lm_is_folder(incoming.text);
    for (lm_shard *shard = shards->items; shard < shards->items + shards->count; shard++) {
        lm_path path = lm_path_join(incoming.text, shard->path);
        if (!under_way || !lm_path_exists(path.text)) path = lm_path_join(folder.text, shard->path);
        free(shard->path);
        shard->path = lm_format("%s", path.text);
    }
}

static lm_status move_out(const char *incoming, const char *name, const char *folder, lm_error *err) {
    lm_path from = lm_path_join(incoming, name), to = lm_path_join(folder, name);
    bool moved = lm_file_bytes(from.text) > 0 ? rename(from.text, to.text) == 0
                                              : (unlink(to.text) == 0 || errno == ENOENT) && unlink(from.text) == 0;
    return moved ? LM_OK : lm_write_failure(to.text, err);
}

static lm_status empty_incoming(const char *incoming, lm_error *err) {
    lm_path folder = lm_path_folder(incoming);
    lm_path_list names;
    if (!lm_list_folder(&names, incoming, NULL)) return errno == ENOENT ? LM_OK : lm_write_failure(incoming, err);
    lm_status status = LM_OK;
    for (int64_t i = 0; i < names.count && !status; i++)
        if (lm_ends_with(names.items[i], ".bin")) status = move_out(incoming, names.items[i], folder.text, err);
    lm_path_list_free(&names);
    if (!status) status = lm_sync_path(folder.text, err);
    if (!status) rmdir(incoming);
    return status;
}

/* Only shards under the index's own name count: an index that was copied from another lists that one's. */
static const lm_shard *shard_under_own_name(const lm_shard_list *shards, const char *index_path, int64_t number) {
    if (number >= shards->count) return NULL;
    lm_path name = lm_dataset_shard_path(lm_path_name(index_path).text, number);
    return strcmp(shards->items[number].path, name.text) == 0 ? &shards->items[number] : NULL;
}

static lm_status mark_surplus(const char *staging, const char *index_path, int64_t new_count, lm_error *err) {
    lm_dataset_index older;
    lm_error ignored;
    int64_t count = lm_dataset_index_load(&older, NULL, index_path, &ignored) ? 0 : older.shards.count;
    lm_status status = LM_OK;
    for (int64_t i = new_count; i < count && !status; i++)
        if (shard_under_own_name(&older.shards, index_path, i))
            status = lm_write_file(lm_path_join(staging, older.shards.items[i].path).text, "", 0, err);
    lm_dataset_index_free(&older);
    return status;
}

/* The syncs keep the order of the steps across a power cut. */
lm_status lm_dataset_hand_over(const char *index_path, const lm_shard_list *shards, lm_error *err) {
    lm_path staging = lm_dataset_staging_folder(index_path), incoming = incoming_folder(index_path, shards);
    LM_TRY(mark_surplus(staging.text, index_path, shards->count, err));
    lm_remove_tree(incoming.text);
    lm_status status = lm_publish(staging.text, incoming.text, err);
    if (!status && rename(lm_temporary_path(index_path).text, index_path) != 0)
        status = lm_write_failure(index_path, err);
    if (status) {
        lm_remove_tree(incoming.text);
        return status;
    }
    LM_TRY(lm_sync_path(lm_path_folder(index_path).text, err));
    return empty_incoming(incoming.text, err);
}

lm_status lm_dataset_tidy_up(const char *index_path, lm_error *err) {
    lm_dataset_index index;
    lm_error ignored;
    bool loaded = lm_dataset_index_load(&index, NULL, index_path, &ignored) == LM_OK;
    lm_status status = loaded ? empty_incoming(incoming_folder(index_path, &index.shards).text, err) : LM_OK;
    lm_dataset_index_free(&index);
    LM_TRY(status);
    /* An index that cannot be read just now may still have its shards in one of these. */
    if (loaded || !lm_path_exists(index_path)) lm_remove_numbered(incoming_stem(index_path).text);
    lm_remove_temporaries(staging_stem(index_path).text);
    lm_remove_temporaries(index_path);
    return LM_OK;
}

static const char REMEDY[] = "choose another --output";

static bool is_same_shard(const lm_shard *a, const lm_shard *b) {
    return strcmp(a->path, b->path) == 0 && a->file.checksum == b->file.checksum;
}

/* The shards are named after the index that they were written with. If that is another name, this index is a renamed
 * dataset's, unless it is a spare copy of one that still stands under that name. */
static lm_status prove_index(const char *path, const void *context, lm_error *err) {
    (void)context;
    lm_dataset_index index, original = {0};
    lm_path name;
    lm_status status = lm_dataset_index_load(&index, NULL, path, err);
    if (!status) status = lm_proved_if(lm_dataset_shard_number(&name, index.shards.items[0].path) == 0);
    if (!status && strcmp(name.text, lm_path_name(path).text) != 0) {
        status = lm_dataset_index_load(&original, NULL, lm_path_join(lm_path_folder(path).text, name.text).text, err);
        if (!status) status = lm_proved_if(is_same_shard(index.shards.items, original.shards.items));
    }
    lm_dataset_index_free(&original);
    lm_dataset_index_free(&index);
    return status;
}

lm_status lm_dataset_check_index_replaceable(const char *index_path, lm_error *err) {
    return lm_check_replaceable(index_path,
                                (lm_proof){"a dataset that lm-shard wrote under this name", REMEDY, prove_index}, err);
}

typedef struct {
    const char *index_path;
    const lm_shard *shard; /* It is NULL if the index lists none under this name. */
} listed_shard;

static lm_status prove_shard(const char *path, const void *context, lm_error *err) {
    const listed_shard *listed = context;
    return listed->shard ? lm_token_file_prove_listed(path, &listed->shard->file, listed->index_path, err)
                         : LM_BAD_INPUT;
}

static lm_status check_shards(const lm_shard_list *older, const char *index_path, int64_t shards, lm_error *err) {
    lm_path what = lm_path_of("a shard of %s", index_path);
    for (int64_t number = 0; number < lm_max(shards, older->count); number++) {
        listed_shard listed = {index_path, shard_under_own_name(older, index_path, number)};
        if (number < shards || listed.shard)
            LM_TRY(lm_check_replaceable(lm_dataset_shard_path(index_path, number).text,
                                        (lm_proof){what.text, REMEDY, prove_shard, &listed}, err));
    }
    return LM_OK;
}

/* A copy of an index under another name is a dataset too, and would lose its shards. A link follows the new index. */
static lm_status check_no_copy_needs(const lm_shard *first, const char *index_path, lm_error *err) {
    lm_path folder = lm_path_folder(index_path);
    lm_path_list names;
    lm_status status = LM_OK;
    lm_list_folder(&names, folder.text, "*.h5");
    for (int64_t i = 0; i < names.count && !status; i++) {
        lm_path path = lm_path_join(folder.text, names.items[i]);
        struct stat entry;
        if (strcmp(names.items[i], lm_path_name(index_path).text) == 0 || lstat(path.text, &entry) != 0 ||
            !S_ISREG(entry.st_mode))
            continue;
        lm_dataset_index other;
        if (lm_dataset_index_load(&other, NULL, path.text, err) == LM_FAILED) status = LM_FAILED;
        if (other.shards.count > 0 && is_same_shard(other.shards.items, first))
            status = lm_refuse(
                err, "%s: its shards are also those of %s, so they are not overwritten; remove that index, or %s",
                index_path, path.text, REMEDY);
        lm_dataset_index_free(&other);
    }
    lm_path_list_free(&names);
    return status;
}

lm_status lm_dataset_check_replaceable(const char *index_path, int64_t shards, lm_error *err) {
    LM_TRY(lm_dataset_check_index_replaceable(index_path, err));
    lm_dataset_index older;
    if (lm_dataset_index_load(&older, NULL, index_path, err) == LM_FAILED) return LM_FAILED;
    lm_status status = check_shards(&older.shards, index_path, shards, err);
    const lm_shard *first = shard_under_own_name(&older.shards, index_path, 0);
    if (!status && first) status = check_no_copy_needs(first, index_path, err);
    lm_dataset_index_free(&older);
    return status;
}
