#include "common/data/listing.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/formats/dataset_handover.h"
#include "common/formats/token_index.h"
#include "common/formats/tokenizer_in_index.h"
#include "kernels/counts.h"

bool lm_match_pattern(glob_t *matches, const char *path) {
    *matches = (glob_t){0};
    return !lm_input_may_exist(path) && glob(path, 0, NULL, matches) == 0;
}

static void add_own_files_as_sources(lm_listing *listing) {
    for (const lm_shard *shard = listing->files.items; shard < listing->files.items + listing->files.count; shard++)
        if (shard->file.tokens > 0) lm_source_files_add(&listing->source_files, shard->file.fingerprint);
}

static void list_one(lm_listing *listing, const char *path, lm_token_file file) {
    listing->files = (lm_shard_list){lm_alloc(1, sizeof(lm_shard)), 1};
    listing->files.items[0] = (lm_shard){lm_format("%s", path), file};
    add_own_files_as_sources(listing);
}

void lm_listing_of_bare_file(lm_listing *listing, const char *path, lm_token_file file) {
    *listing = (lm_listing){LM_BARE_FILES, .table = {file.tokens, .highest_id = -1, .highest_id_document = -1}};
    list_one(listing, path, file);
}

static lm_status load_bare(lm_listing *listing, const char *path, lm_error *err) {
    lm_input in;
    lm_token_file file;
    lm_status status = lm_token_file_open(&in, &file, path, err);
    lm_input_close(&in);
    LM_TRY(status);
    lm_listing_of_bare_file(listing, path, file);
    return LM_OK;
}

static lm_status load_token_file(lm_listing *listing, lm_tokenizer_files *tokenizer, const char *path,
                                 lm_tokenizer_detail detail, lm_error *err) {
    lm_token_paths paths = lm_token_paths_of(path);
    lm_token_index index;
    lm_token_origin origin;
    lm_h5 h5;
    lm_status status = lm_h5_open(&h5, paths.index.text, lm_token_index_format, err);
    if (!status) status = lm_token_index_get(&index, &h5, err);
    if (!status)
        status = detail == LM_WHOLE_TOKENIZER ? lm_tokenizer_files_get(tokenizer, &h5, err)
                                              : lm_tokenizer_files_get_description(tokenizer, &h5, err);
    lm_status recalled = status ? status : lm_token_origin_get(&origin, &h5, err);
    lm_h5_close(&h5);
    LM_TRY(recalled == LM_FAILED ? recalled : status);
    *listing = (lm_listing){LM_TOKEN_FILE, lm_format("%s", paths.index.text), .table = index.table};
    list_one(listing, paths.bin.text, index.file);
    if (!recalled && index.file.tokens > 0) lm_source_files_add(&listing->source_files, origin.input_checksum);
    return LM_OK;
}

static lm_status load_dataset(lm_listing *listing, lm_tokenizer_files *tokenizer, const char *path, lm_error *err) {
    lm_dataset_index index;
    lm_status status = lm_dataset_index_load(&index, tokenizer, path, err);
    *listing = (lm_listing){LM_DATASET, lm_format("%s", path), index.shards, index.table, index.source_files};
    LM_TRY(status);
    lm_dataset_locate_shards(&listing->files, path);
    add_own_files_as_sources(listing);
    return LM_OK;
}

lm_data_kind lm_data_kind_of(const char *path) {
    if (lm_ends_with(path, ".h5")) return lm_h5_has_format(path, lm_token_index_format) ? LM_TOKEN_FILE : LM_DATASET;
    /* A dataset train.h5 may share its folder with an unrelated train.bin. */
    lm_path index = lm_token_paths_of(path).index;
    return !lm_input_may_exist(index.text) || lm_h5_has_format(index.text, lm_dataset_format) ? LM_BARE_FILES
                                                                                              : LM_TOKEN_FILE;
}

static lm_status load_one(lm_listing *listing, lm_tokenizer_files *tokenizer, const char *path,
                          lm_tokenizer_detail detail, lm_error *err) {
    switch (lm_data_kind_of(path)) {
    case LM_DATASET: return load_dataset(listing, tokenizer, path, err);
    case LM_TOKEN_FILE: return load_token_file(listing, tokenizer, path, detail, err);
    default: return load_bare(listing, path, err);
    }
}

static lm_status load_several(lm_listing *listing, const glob_t *paths, const char *pattern, lm_error *err) {
    for (size_t i = 0; i < paths->gl_pathc; i++) {
        const char *path = paths->gl_pathv[i];
        if (lm_data_kind_of(path) != LM_BARE_FILES)
            return lm_refuse(err, "%s: matches %s, which is no bare .bin; join such files with lm-shard", pattern,
                             path);
        lm_listing more;
        LM_TRY(load_bare(i == 0 ? listing : &more, path, err));
        if (i > 0) lm_listing_join(listing, &more);
    }
    return LM_OK;
}

lm_status lm_listing_load(lm_listing *listing, lm_tokenizer_files *tokenizer, const char *path,
                          lm_tokenizer_detail detail, lm_error *err) {
    *listing = (lm_listing){0};
    *tokenizer = (lm_tokenizer_files){0};
    glob_t matches;
    if (!lm_match_pattern(&matches, path)) return load_one(listing, tokenizer, path, detail, err);
    lm_status status = matches.gl_pathc == 1 ? load_one(listing, tokenizer, matches.gl_pathv[0], detail, err)
                                             : load_several(listing, &matches, path, err);
    globfree(&matches);
    return status;
}

void lm_listing_free(lm_listing *listing) {
    lm_shard_list_free(&listing->files);
    lm_source_files_free(&listing->source_files);
    free(listing->index_path);
    *listing = (lm_listing){0};
}

void lm_listing_join(lm_listing *listing, lm_listing *more) {
    lm_shard_list *files = &listing->files;
    int64_t capacity = 0;
    files->items = lm_grow(files->items, &capacity, files->count + more->files.count, sizeof *files->items);
    for (int64_t i = 0; i < more->files.count; i++)
        files->items[files->count++] = more->files.items[i];
    listing->table.tokens += more->table.tokens;
    lm_source_files_inherit(&listing->source_files, &more->source_files, NULL, false);
    more->files.count = 0;
    lm_listing_free(more);
}

/* This holds the index that was last consulted, and the consecutive shards of it that have been met since. */
typedef struct {
    lm_path path;
    lm_dataset_index index; /* It has no shards if the path holds no sound index. */
    int64_t first, end;
} consulted_dataset;

/* Shards divide a dataset as a split does, so some of them may validate a run on the others. */
static void inherit_from_shards(lm_listing *listing, consulted_dataset *dataset) {
    const lm_dataset_index *index = &dataset->index;
    if (dataset->first == dataset->end) return;
    lm_split_side side = {index->table.offsets[LM_TOKEN_OFFSETS].checksum ^ index->shards.items[0].file.checksum,
                          dataset->first, dataset->end};
    lm_source_files_inherit(&listing->source_files, &index->source_files, &side, false);
    dataset->first = dataset->end;
}

static lm_status consult_dataset(lm_listing *listing, lm_shard *file, consulted_dataset *dataset, lm_error *err) {
    lm_path path;
    int64_t number = lm_dataset_shard_number(&path, file->path);
    if (number < 0) return LM_OK;
    if (strcmp(path.text, dataset->path.text) != 0) {
        inherit_from_shards(listing, dataset);
        lm_dataset_index_free(&dataset->index);
        dataset->path = path;
        if (lm_dataset_index_load(&dataset->index, NULL, path.text, err) == LM_FAILED) return LM_FAILED;
    }
    const lm_shard_list *shards = &dataset->index.shards;
    if (number >= shards->count || strcmp(shards->items[number].path, lm_path_name(file->path).text) != 0) return LM_OK;
    if (number != dataset->end) {
        inherit_from_shards(listing, dataset);
        dataset->first = number;
    }
    dataset->end = number + 1;
    file->file = shards->items[number].file;
    file->dataset_path = lm_format("%s", path.text);
    return LM_OK;
}

lm_status lm_listing_consult_datasets(lm_listing *listing, lm_error *err) {
    consulted_dataset dataset = {0};
    lm_status status = LM_OK;
    for (int64_t i = 0; i < listing->files.count && listing->kind == LM_BARE_FILES && !status; i++)
        status = consult_dataset(listing, &listing->files.items[i], &dataset, err);
    inherit_from_shards(listing, &dataset);
    lm_dataset_index_free(&dataset.index);
    return status;
}

const char *lm_listing_index_of(const lm_listing *listing, int64_t file) {
    return listing->index_path ? listing->index_path : listing->files.items[file].dataset_path;
}

lm_status lm_listing_open(lm_input *in, const lm_listing *listing, int64_t file, lm_error *err) {
    const lm_shard *listed = &listing->files.items[file];
    const char *index_path = lm_listing_index_of(listing, file);
    if (index_path) return lm_token_file_open_listed(in, listed->path, &listed->file, index_path, err);
    lm_token_file found;
    LM_TRY(lm_token_file_open(in, &found, listed->path, err));
    if (found.fingerprint == listed->file.fingerprint) return LM_OK;
    return lm_refuse(err, "%s: changed while in use; restore it, or start again on the new data", listed->path);
}

int lm_listing_token_bytes(const lm_listing *listing) {
    int token_bytes = 0;
    for (int64_t i = 0; i < listing->files.count; i++)
        token_bytes = (int)lm_max(token_bytes, listing->files.items[i].file.token_bytes);
    return token_bytes;
}
