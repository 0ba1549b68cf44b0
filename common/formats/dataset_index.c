#include "common/formats/dataset_index.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/formats/token_index.h"
#include "common/formats/tokenizer_in_index.h"
#include "kernels/counts.h"

const lm_h5_format lm_dataset_format = {"lmsuite dataset", 2};

/* Each is an int64 array with a value for every shard. */
enum { TOKENS, TOKEN_BYTES, CHECKSUM, FINGERPRINT, COLUMNS };
static const char *const column_names[COLUMNS] = {"shard_tokens", "shard_token_bytes", "shard_checksums",
                                                  "shard_fingerprints"};
static const char PATHS[] = "shard_paths";
enum { MAX_PATH_BYTES = 1024 };

void lm_shard_list_free(lm_shard_list *shards) {
    for (int64_t i = 0; i < shards->count; i++) {
        free(shards->items[i].path);
        free(shards->items[i].dataset_path);
    }
    free(shards->items);
    *shards = (lm_shard_list){0};
}

static lm_status get_paths(lm_shard_list *shards, lm_h5 *h5, lm_error *err) {
    lm_h5_shape found;
    LM_TRY(lm_h5_get_shape(h5, PATHS, &found, err));
    int64_t count = found.dims[0], width = found.dims[1];
    if (count < 1 || count > LM_MAX_SHARDS || width < 1 || width > MAX_PATH_BYTES)
        return lm_refuse(err, "%s: '%s' is %" PRId64 " x %" PRId64 ", not 1 x 1 to %d x %d; make the file again",
                         h5->path, PATHS, count, width, LM_MAX_SHARDS, MAX_PATH_BYTES);
    char *rows = lm_alloc(count * width, 1);
    lm_status status = lm_h5_get_checked(h5, PATHS, (lm_h5_shape){LM_U8, 2, {count, width}}, rows, err);
    *shards = (lm_shard_list){lm_alloc(count, sizeof *shards->items), count};
    for (int64_t i = 0; i < count; i++)
        shards->items[i].path = lm_format("%.*s", (int)width, rows + i * width);
    free(rows);
    return status;
}

/* values[COLUMNS, shards] */
static lm_status decode_columns(lm_dataset_index *index, const int64_t *values, const char *path, lm_error *err) {
    int64_t count = index->shards.count, left = index->table.tokens;
    for (int64_t i = 0; i < count; i++) {
        int64_t tokens = values[TOKENS * count + i], token_bytes = values[TOKEN_BYTES * count + i];
        if (tokens < 1 || tokens > left || (i == count - 1 && tokens < left) || (token_bytes != 2 && token_bytes != 4))
            return lm_refuse(err,
                             "%s: shard %" PRId64 " has %" PRId64 " tokens of %" PRId64 " bytes where %" PRId64
                             " tokens are left; copy or make the file again",
                             path, i, tokens, token_bytes, left);
        left -= tokens;
        index->shards.items[i].file = (lm_token_file){.tokens = tokens,
                                                      .token_bytes = (int)token_bytes,
                                                      .checksum = (uint64_t)values[CHECKSUM * count + i],
                                                      .fingerprint = (uint64_t)values[FINGERPRINT * count + i]};
    }
    return LM_OK;
}

static lm_status get_columns(lm_dataset_index *index, lm_h5 *h5, lm_error *err) {
    int64_t count = index->shards.count, *values = lm_alloc(COLUMNS * count, sizeof *values);
    lm_status status = LM_OK;
    for (int c = 0; c < COLUMNS && !status; c++)
        status = lm_h5_get_checked(h5, column_names[c], (lm_h5_shape){LM_I64, 1, {count}}, values + c * count, err);
    if (!status) status = decode_columns(index, values, h5->path, err);
    free(values);
    return status;
}

static lm_status locate_block_checksums(lm_shard_list *shards, lm_h5 *h5, lm_error *err) {
    int64_t blocks = 0, position;
    for (int64_t i = 0; i < shards->count; i++)
        blocks += lm_token_file_blocks(&shards->items[i].file);
    LM_TRY(lm_block_checksums_locate(&position, h5, LM_TOKEN_BLOCKS_ARRAY, blocks, err));
    for (int64_t i = 0; i < shards->count && position > 0; i++) {
        shards->items[i].file.block_checksums_position = position;
        position += lm_token_file_blocks(&shards->items[i].file) * LM_BLOCK_CHECKSUM_BYTES;
    }
    return LM_OK;
}

lm_status lm_dataset_index_load(lm_dataset_index *index, lm_tokenizer_files *tokenizer, const char *path,
                                lm_error *err) {
    lm_h5 h5;
    *index = (lm_dataset_index){0};
    if (tokenizer) *tokenizer = (lm_tokenizer_files){0};
    lm_status status = lm_h5_open(&h5, path, lm_dataset_format, err);
    if (!status) status = lm_document_table_get(&index->table, &h5, err);
    if (!status) status = get_paths(&index->shards, &h5, err);
    if (!status) status = get_columns(index, &h5, err);
    if (!status) status = locate_block_checksums(&index->shards, &h5, err);
    if (!status) status = lm_source_files_get(&index->source_files, &h5, err);
    if (!status && tokenizer) status = lm_tokenizer_files_get(tokenizer, &h5, err);
    lm_h5_close(&h5);
    if (status) lm_dataset_index_free(index);
    return status;
}

void lm_dataset_index_free(lm_dataset_index *index) {
    lm_shard_list_free(&index->shards);
    lm_source_files_free(&index->source_files);
}

lm_status lm_index_tokenizer_load(lm_tokenizer_files *tokenizer, const char *path, const char *eos_token,
                                  lm_error *err) {
    lm_h5 h5;
    *tokenizer = (lm_tokenizer_files){0};
    lm_h5_format format = lm_h5_has_format(path, lm_token_index_format) ? lm_token_index_format : lm_dataset_format;
    lm_status status = lm_h5_open(&h5, path, format, err);
    if (!status) status = lm_tokenizer_files_get(tokenizer, &h5, err);
    lm_h5_close(&h5);
    LM_TRY(status);
    if (!tokenizer->json) return lm_refuse(err, "%s: holds no tokenizer; name the tokenizer's own files", path);
    const char *own = tokenizer->special[LM_TOKEN_EOS].text;
    if (!eos_token || (own && strcmp(own, eos_token) == 0)) return LM_OK;
    lm_tokenizer_files_free(tokenizer);
    return lm_refuse(err, "%s: its end token is not %s; leave --eos_token out", path, eos_token);
}

static lm_status put_paths(lm_h5 *h5, const lm_shard_list *shards, lm_error *err) {
    int64_t width = 0;
    for (int64_t i = 0; i < shards->count; i++)
        width = lm_max(width, (int64_t)strlen(shards->items[i].path));
    char *rows = lm_alloc(shards->count * width, 1);
    for (int64_t i = 0; i < shards->count; i++)
        strncpy(rows + i * width, shards->items[i].path, (size_t)width);
    lm_status status = lm_h5_put_checked(h5, PATHS, (lm_h5_shape){LM_U8, 2, {shards->count, width}}, rows, err);
    free(rows);
    return status;
}

static lm_status put_columns(lm_h5 *h5, const lm_shard_list *shards, lm_error *err) {
    int64_t count = shards->count, *values = lm_alloc(COLUMNS * count, sizeof *values);
    for (int64_t i = 0; i < count; i++) {
        const lm_token_file *file = &shards->items[i].file;
        values[TOKENS * count + i] = file->tokens;
        values[TOKEN_BYTES * count + i] = file->token_bytes;
        values[CHECKSUM * count + i] = (int64_t)file->checksum;
        values[FINGERPRINT * count + i] = (int64_t)file->fingerprint;
    }
    lm_status status = LM_OK;
    for (int c = 0; c < COLUMNS && !status; c++)
        status = lm_h5_put_checked(h5, column_names[c], (lm_h5_shape){LM_I64, 1, {count}}, values + c * count, err);
    free(values);
    return status;
}

lm_status lm_dataset_index_put(lm_h5 *h5, const lm_shard_list *shards, lm_block_writer *blocks,
                               lm_document_writer *documents, const lm_tokenizer_files *tokenizer, lm_error *err) {
    LM_TRY(put_paths(h5, shards, err));
    LM_TRY(put_columns(h5, shards, err));
    LM_TRY(lm_tokenizer_files_put(tokenizer, h5, err));
    LM_TRY(lm_block_writer_put(blocks, h5, LM_TOKEN_BLOCKS_ARRAY, err));
    return lm_document_writer_put(documents, h5, err);
}
