#include "common/formats/tokenizer_files.h"

#include <malloc.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/formats/byte_tokenizer.h"
#include "common/formats/checkpoint.h"
#include "common/formats/file_hash.h"
#include "common/formats/hub_cache.h"
#include "common/formats/tokenizer_conversion.h"
#include "common/formats/tokenizer_json.h"

const lm_special_keys lm_special_token_keys[LM_SPECIAL_TOKENS] = {
    [LM_TOKEN_EOS] = {"eos_token", "eos_token_id"},
    [LM_TOKEN_BOS] = {"bos_token", "bos_token_id"},
    [LM_TOKEN_PAD] = {"pad_token", "pad_token_id"},
    [LM_TOKEN_UNK] = {"unk_token", "unk_token_id"},
};

static lm_named_token find_token(const json_t *root, const char *text) {
    int32_t id = text ? lm_tokenizer_json_find(root, text) : -1;
    return (lm_named_token){id < 0 ? NULL : lm_format("%s", text), id};
}

/* The first name that the vocabulary has stays. */
static void offer_token(lm_named_token *token, const json_t *root, const char *text) {
    if (!token->text) *token = find_token(root, text);
}

static const char *named_in(const json_t *file, const char *key) {
    return json_string_value(lm_token_content(json_object_get(file, key)));
}

static bool is_byte_tokenizer(const lm_tokenizer_files *files) {
    char *built_in = lm_byte_tokenizer_json();
    bool same = strcmp(built_in, files->json) == 0;
    free(built_in);
    return same;
}

static bool is_checkpoint(const lm_tokenizer_folder *folder) {
    return folder->path && lm_checkpoint_has(folder->path, LM_CHECKPOINT_WEIGHTS);
}

/* Of several ids, a chat model's config.json lists the end of documents first. A checkpoint's tokenizer has the end
 * token of its data, or none, whatever the model's config says. */
static const char *end_by_id(const lm_tokenizer_folder *folder, const json_t *root) {
    const json_t *id = json_object_get(folder->model, "eos_token_id");
    if (!id || is_checkpoint(folder)) return NULL;
    return lm_tokenizer_json_token(root, lm_tokenizer_json_id(json_is_array(id) ? json_array_get(id, 0) : id));
}

static lm_status name_special_tokens(lm_tokenizer_files *files, const json_t *root, const lm_tokenizer_folder *folder,
                                     const char *path, const char *eos_token, lm_error *err) {
    lm_named_token *end = &files->special[LM_TOKEN_EOS];
    offer_token(end, root, eos_token);
    if (eos_token && !end->text)
        return lm_refuse(err, "%s: has no token '%s'; give --eos_token as the vocabulary spells it", path, eos_token);
    const char *document_end = named_in(folder->config, LM_DOCUMENT_END_KEY);
    offer_token(end, root, document_end);
    for (int role = 0; role < LM_SPECIAL_TOKENS; role++) {
        offer_token(&files->special[role], root, named_in(folder->config, lm_special_token_keys[role].text));
        offer_token(&files->special[role], root, named_in(folder->special_tokens, lm_special_token_keys[role].text));
    }
    offer_token(end, root, lm_tokenizer_json_appended(root));
    if (is_byte_tokenizer(files)) offer_token(end, root, LM_BYTE_TOKENIZER_END);
    if (!end->text) offer_token(end, root, end_by_id(folder, root));
    for (int role = 0; role < LM_SPECIAL_TOKENS; role++) {
        const char *key = lm_special_token_keys[role].text;
        if (!json_object_get(folder->config, key))
            offer_token(&files->special[role], root, named_in(folder->default_tokens, key));
    }
    const char *model_eos = named_in(folder->config, "eos_token");
    if (document_end && model_eos && end->text && strcmp(model_eos, end->text) != 0)
        files->model_eos = find_token(root, model_eos);
    return LM_OK;
}

static uint64_t checksum_of(const json_t *value) {
    return lm_json_checksum(value ? (json_t *)value : json_null());
}

/* An export ends documents as its training did, unless someone has given it another post-processor since. */
static bool restore_post_processor(json_t *changes, const json_t *config, const json_t *root) {
    json_t *original = json_object_get(config, LM_POST_PROCESSOR_KEY);
    json_t *exported = lm_post_processor_without_suffix(original);
    bool is_untouched = exported && checksum_of(exported) == checksum_of(json_object_get(root, "post_processor"));
    if (is_untouched) json_object_set(changes, "post_processor", original);
    json_decref(exported);
    return is_untouched;
}

static lm_status apply_changes(lm_tokenizer_files *files, json_t **root, json_t *changes, const char *path,
                               lm_error *err) {
    bool is_changed = false;
    const char *key;
    json_t *value;
    json_object_foreach(changes, key, value) {
        if (checksum_of(value) == checksum_of(json_object_get(*root, key))) continue;
        char *text = lm_tokenizer_json_replace(files->json, key, value);
        free(files->json);
        files->json = text;
        files->json_bytes = (int64_t)strlen(text);
        is_changed = true;
    }
    if (!is_changed) return LM_OK;
    json_decref(*root);
    *root = NULL;
    LM_TRY(lm_tokenizer_json_parse(root, files->json, files->json_bytes, path, err));
    files->checksum = lm_json_checksum(*root);
    lm_tokenizer_json_settle_added(*root);
    return lm_tokenizer_json_vocab_size(&files->vocab_size, *root, path, err);
}

/* A checkpoint's tokenizer.json is what made its data, so nothing beside it may change an id. */
static lm_status follow_folder(lm_tokenizer_files *files, json_t **root, const lm_tokenizer_folder *folder,
                               const char *path, const char *eos_token, lm_error *err) {
    if (!folder->path || folder->is_converted || is_checkpoint(folder)) return LM_OK;
    json_t *changes = json_object();
    files->is_export = restore_post_processor(changes, folder->config, *root);
    lm_status status = lm_tokenizer_change_steps(changes, folder, *root, err);
    if (!status) status = lm_tokenizer_change_tokens(changes, folder, *root, eos_token != NULL, err);
    if (!status) status = apply_changes(files, root, changes, path, err);
    json_decref(changes);
    return status;
}

static uint64_t hash_with_end(uint64_t checksum, const lm_tokenizer_files *files) {
    int32_t end = files->special[LM_TOKEN_EOS].id;
    return XXH3_64bits_withSeed(&end, sizeof end, checksum);
}

static lm_status describe(lm_tokenizer_files *files, json_t **root, const lm_tokenizer_folder *folder, const char *path,
                          const char *eos_token, lm_error *err) {
    files->checksum = files->file_checksum = lm_json_checksum(*root);
    lm_tokenizer_json_settle_added(*root);
    LM_TRY(lm_tokenizer_json_vocab_size(&files->vocab_size, *root, path, err));
    LM_TRY(follow_folder(files, root, folder, path, eos_token, err));
    LM_TRY(name_special_tokens(files, *root, folder, path, eos_token, err));
    files->settings = lm_tokenizer_folder_settings(folder);
    files->splits_special_tokens = lm_json_is_on(folder->config, "split_special_tokens");
    files->checksum += files->splits_special_tokens;
    files->hash = hash_with_end(files->checksum, files);
    return LM_OK;
}

static lm_status find_file(lm_path *file, const char *path, lm_error *err) {
    LM_TRY(lm_hub_resolve(file, path, LM_HUB_TOKENIZER, err));
    if (!lm_is_folder(file->text)) return LM_OK;
    *file = lm_tokenizer_file_in(file->text);
    if (file->text[0]) return LM_OK;
    return lm_refuse(
        err, "%s: has no " LM_TOKENIZER_FILE ", vocab.json, tokenizer.model or spiece.model; name a folder with one",
        path);
}

static lm_status read_file(lm_tokenizer_files *files, lm_tokenizer_folder *folder, const char *path, lm_error *err) {
    if (lm_tokenizer_needs_conversion(path)) {
        LM_TRY(lm_tokenizer_convert(&files->json, folder, path, err));
        files->json_bytes = (int64_t)strlen(files->json);
        return LM_OK;
    }
    LM_TRY(lm_read_text(&files->json, &files->json_bytes, path, LM_MAX_TOKENIZER_BYTES, err));
    return lm_tokenizer_check_not_pointer((lm_span){(uint8_t *)files->json, files->json_bytes}, path, err);
}

lm_status lm_tokenizer_files_parse(lm_tokenizer_files *files, json_t **root, const char *path, const char *eos_token,
                                   lm_error *err) {
    *files = (lm_tokenizer_files){0};
    *root = NULL;
    bool built_in = strcmp(path, LM_BYTE_TOKENIZER) == 0;
    lm_path file = lm_path_of("%s", path);
    if (!built_in) LM_TRY(find_file(&file, path, err));
    files->packed = lm_alloc(1, sizeof *files->packed);
    lm_path beside = lm_path_folder(file.text);
    lm_tokenizer_folder folder = {0};
    lm_status status = LM_OK;
    if (built_in) {
        files->json = lm_byte_tokenizer_json();
        files->json_bytes = (int64_t)strlen(files->json);
    } else {
        status = lm_tokenizer_folder_read(&folder, beside.text, err);
        if (!status) status = read_file(files, &folder, file.text, err);
    }
    if (!status) status = lm_tokenizer_json_parse(root, files->json, files->json_bytes, file.text, err);
    if (!status) status = describe(files, root, &folder, file.text, eos_token, err);
    lm_tokenizer_folder_free(&folder);
    if (status) lm_tokenizer_files_free(files);
    return status;
}

lm_status lm_tokenizer_files_load(lm_tokenizer_files *files, const char *path, const char *eos_token, lm_error *err) {
    json_t *root;
    lm_status status = lm_tokenizer_files_parse(files, &root, path, eos_token, err);
    json_decref(root);
    malloc_trim(0); /* A large vocabulary leaves 100 MB of small blocks, which no tensor would reuse. */
    return status;
}

static lm_named_token copy_of(lm_named_token token) {
    return (lm_named_token){token.text ? lm_format("%s", token.text) : NULL, token.id};
}

void lm_tokenizer_files_copy(lm_tokenizer_files *copy, const lm_tokenizer_files *files) {
    *copy = *files;
    copy->json = lm_format("%s", files->json);
    copy->settings = json_copy(files->settings);
    copy->packed = lm_alloc(1, sizeof *copy->packed);
    copy->model_eos = copy_of(files->model_eos);
    for (int role = 0; role < LM_SPECIAL_TOKENS; role++)
        copy->special[role] = copy_of(files->special[role]);
}

/* The files beside a tokenizer.json may add tokens that `files` lacks. */
static void take_token(lm_named_token *token, lm_named_token other, const lm_tokenizer_files *files) {
    if (!other.text || other.id >= files->vocab_size) return;
    free(token->text);
    *token = copy_of(other);
}

void lm_tokenizer_files_overlay(lm_tokenizer_files *files, const lm_tokenizer_files *other) {
    if (other->settings && !files->settings) files->settings = json_object();
    json_object_update(files->settings, other->settings);
    const lm_named_token *model_eos = lm_tokenizer_model_eos(other);
    if (model_eos->id != files->special[LM_TOKEN_EOS].id) take_token(&files->model_eos, *model_eos, files);
    for (int role = 0; role < LM_SPECIAL_TOKENS; role++)
        if (role != LM_TOKEN_EOS) take_token(&files->special[role], other->special[role], files);
}

bool lm_tokenizer_encodes_like(const lm_tokenizer_files *loaded, const lm_tokenizer_files *other) {
    return !lm_tokenizers_differ(loaded, other) || hash_with_end(loaded->checksum, other) == other->hash;
}

bool lm_tokenizer_describes(const lm_tokenizer_files *loaded, const lm_tokenizer_files *other) {
    return lm_tokenizer_encodes_like(loaded, other) || hash_with_end(loaded->file_checksum, other) == other->hash;
}

void lm_tokenizer_files_free(lm_tokenizer_files *files) {
    free(files->json);
    free(files->model_eos.text);
    json_decref(files->settings);
    if (files->packed) free(files->packed->data);
    free(files->packed);
    for (int role = 0; role < LM_SPECIAL_TOKENS; role++)
        free(files->special[role].text);
    *files = (lm_tokenizer_files){0};
}
