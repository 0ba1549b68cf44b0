#include "common/formats/tokenizer_in_index.h"

#include <stdlib.h>
#include <string.h>
#include <zlib.h>

#include "common/base/memory.h"
#include "common/formats/tokenizer_json.h"

static const char ARRAY[] = "tokenizer", SETTINGS[] = "tokenizer_config", SPLITS[] = "split_special_tokens";

/* This compresses at the fastest level, since a short run waits for it. */
lm_status lm_tokenizer_files_pack(const lm_tokenizer_files *files, lm_error *err) {
    lm_packed_tokenizer *packed = files->packed;
    if (packed->bytes > 0) return LM_OK;
    uLongf bytes = compressBound((uLong)files->json_bytes);
    free(packed->data);
    packed->data = lm_alloc((int64_t)bytes, 1);
    int result = compress2(packed->data, &bytes, (const Bytef *)files->json, (uLong)files->json_bytes, Z_BEST_SPEED);
    if (result != Z_OK) return lm_fail(err, "cannot compress the tokenizer: %s", zError(result));
    packed->bytes = (int64_t)bytes;
    return LM_OK;
}

static lm_status put_settings(const lm_tokenizer_files *files, lm_h5 *index, lm_error *err) {
    if (!files->settings && !files->splits_special_tokens) return LM_OK;
    json_t *settings = files->settings ? json_copy(files->settings) : json_object();
    if (files->splits_special_tokens) json_object_set_new(settings, SPLITS, json_true());
    char *text = lm_json_text(settings, JSON_SORT_KEYS);
    lm_status status = lm_h5_put_checked(index, SETTINGS, (lm_h5_shape){LM_U8, 1, {(int64_t)strlen(text)}}, text, err);
    free(text);
    json_decref(settings);
    return status;
}

lm_status lm_tokenizer_files_put(const lm_tokenizer_files *files, lm_h5 *index, lm_error *err) {
    if (!files->json) return LM_OK;
    LM_TRY(lm_tokenizer_files_pack(files, err));
    LM_TRY(lm_h5_put_checked(index, ARRAY, (lm_h5_shape){LM_U8, 1, {files->packed->bytes}}, files->packed->data, err));
    LM_TRY(lm_h5_put_int(index, ARRAY, "json_bytes", files->json_bytes, err));
    LM_TRY(lm_h5_put_hash(index, ARRAY, "hash", files->hash, err));
    LM_TRY(lm_h5_put_int(index, ARRAY, "vocab_size", files->vocab_size, err));
    for (int role = 0; role < LM_SPECIAL_TOKENS; role++) {
        const char *text = files->special[role].text;
        LM_TRY(lm_h5_put_int(index, ARRAY, lm_special_token_keys[role].id, text ? files->special[role].id : -1, err));
        if (text) LM_TRY(lm_h5_put_text(index, ARRAY, lm_special_token_keys[role].text, text, err));
    }
    return put_settings(files, index, err);
}

static lm_status damaged(const lm_h5 *index, lm_error *err) {
    return lm_refuse(err, "%s: the tokenizer in it is damaged; copy or make the file again", index->path);
}

static lm_status get_json(lm_tokenizer_files *files, lm_h5 *index, lm_error *err) {
    lm_h5_shape found;
    LM_TRY(lm_h5_get_shape(index, ARRAY, &found, err));
    LM_TRY(lm_h5_get_int(index, ARRAY, "json_bytes", &files->json_bytes, err));
    if (found.dims[0] > LM_MAX_TOKENIZER_BYTES || files->json_bytes < 1 || files->json_bytes > LM_MAX_TOKENIZER_BYTES)
        return damaged(index, err);
    Bytef *packed = lm_alloc(found.dims[0], 1);
    files->json = lm_alloc(files->json_bytes + 1, 1);
    uLongf bytes = (uLongf)files->json_bytes;
    lm_status status = lm_h5_get_checked(index, ARRAY, (lm_h5_shape){LM_U8, 1, {found.dims[0]}}, packed, err);
    if (!status && (uncompress((Bytef *)files->json, &bytes, packed, (uLong)found.dims[0]) != Z_OK ||
                    (int64_t)bytes != files->json_bytes))
        status = damaged(index, err);
    free(packed);
    return status;
}

static lm_status get_settings(lm_tokenizer_files *files, lm_h5 *index, lm_error *err) {
    if (!lm_h5_has_array(index, SETTINGS)) return LM_OK;
    lm_h5_shape found;
    LM_TRY(lm_h5_get_shape(index, SETTINGS, &found, err));
    if (found.dims[0] > LM_MAX_TOKENIZER_BYTES) return damaged(index, err);
    char *text = lm_alloc(found.dims[0] + 1, 1);
    lm_status status = lm_h5_get_checked(index, SETTINGS, (lm_h5_shape){LM_U8, 1, {found.dims[0]}}, text, err);
    if (!status) status = lm_json_parse(&files->settings, text, found.dims[0], 0, index->path, err);
    free(text);
    files->splits_special_tokens = lm_json_is_on(files->settings, SPLITS);
    json_object_del(files->settings, SPLITS);
    return status;
}

static lm_status read_description(lm_tokenizer_files *files, lm_h5 *index, lm_error *err) {
    LM_TRY(lm_h5_get_hash(index, ARRAY, "hash", &files->hash, err));
    LM_TRY(lm_h5_get_int(index, ARRAY, "vocab_size", &files->vocab_size, err));
    if (files->vocab_size < 1 || files->vocab_size > INT32_MAX) return damaged(index, err);
    for (int role = 0; role < LM_SPECIAL_TOKENS; role++) {
        int64_t id;
        LM_TRY(lm_h5_get_int(index, ARRAY, lm_special_token_keys[role].id, &id, err));
        if (id < -1 || id >= files->vocab_size) return damaged(index, err);
        files->special[role].id = (int32_t)id;
        if (id >= 0)
            LM_TRY(lm_h5_get_text(index, ARRAY, lm_special_token_keys[role].text, &files->special[role].text, err));
    }
    return LM_OK;
}

lm_status lm_tokenizer_files_get_description(lm_tokenizer_files *files, lm_h5 *index, lm_error *err) {
    *files = (lm_tokenizer_files){0};
    lm_status status = lm_h5_has_array(index, ARRAY) ? read_description(files, index, err) : LM_OK;
    if (status) lm_tokenizer_files_free(files);
    return status;
}

lm_status lm_tokenizer_files_get(lm_tokenizer_files *files, lm_h5 *index, lm_error *err) {
    LM_TRY(lm_tokenizer_files_get_description(files, index, err));
    if (files->vocab_size == 0) return LM_OK;
    files->packed = lm_alloc(1, sizeof *files->packed);
    lm_status status = get_json(files, index, err);
    if (!status) status = get_settings(files, index, err);
    if (status) lm_tokenizer_files_free(files);
    return status;
}
