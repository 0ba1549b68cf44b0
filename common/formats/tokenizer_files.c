#include "common/formats/tokenizer_files.h"

#include <malloc.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/base/output.h"
#include "common/formats/byte_tokenizer.h"
#include "common/formats/file_hash.h"
#include "common/formats/tokenizer_json.h"

static const char TOKENIZER_FILE[] = "tokenizer.json", CONFIG_FILE[] = "tokenizer_config.json";
const lm_special_keys lm_special_token_keys[LM_SPECIAL_TOKENS] = {
    [LM_TOKEN_EOS] = {"eos_token", "eos_token_id"},
    [LM_TOKEN_BOS] = {"bos_token", "bos_token_id"},
    [LM_TOKEN_PAD] = {"pad_token", "pad_token_id"},
    [LM_TOKEN_UNK] = {"unk_token", "unk_token_id"},
};

/* The first name given to a role stays. False if the vocabulary lacks it. */
static bool offer_special(lm_tokenizer_files *files, int role, const char *text, const json_t *root) {
    if (!text || files->special[role].text) return true;
    files->special[role].id = lm_tokenizer_json_find(root, text);
    if (files->special[role].id < 0) return false;
    files->special[role].text = lm_format("%s", text);
    return true;
}

/* A token is named by its text, or by an object that has it. */
static json_t *content_of(json_t *entry) {
    return json_is_object(entry) ? json_object_get(entry, "content") : entry;
}

/* To name any other token as special would change how transformers splits text. */
static bool is_added_special(const json_t *root, const json_t *text) {
    size_t index;
    json_t *token;
    json_array_foreach(json_object_get(root, "added_tokens"), index, token) {
        if (json_equal(json_object_get(token, "content"), text)) return json_is_true(json_object_get(token, "special"));
    }
    return false;
}

/* Takes over `value`. The first one given stays. */
static void offer_setting(lm_tokenizer_files *files, const char *key, json_t *value) {
    if (!files->settings) files->settings = json_object();
    if (!json_object_get(files->settings, key)) json_object_set(files->settings, key, value);
    json_decref(value);
}

void lm_tokenizer_files_add_settings(lm_tokenizer_files *files, const lm_tokenizer_files *other) {
    const char *key;
    json_t *value;
    json_object_foreach(other->settings, key, value) {
        offer_setting(files, key, json_incref(value));
    }
}

/* transformers 5 calls the list extra_special_tokens, and reads both names; 4 reads only the older. */
static void keep_settings(lm_tokenizer_files *files, const json_t *root, const json_t *config) {
    static const char *const as_they_are[] = {"chat_template", "padding_side", "truncation_side"};
    static const char *const roles[] = {"sep_token", "cls_token", "mask_token"};
    static const char *const lists[] = {"additional_special_tokens", "extra_special_tokens"};
    for (int i = 0; i < LM_COUNT_OF(as_they_are); i++) {
        json_t *value = json_object_get(config, as_they_are[i]);
        if (value && !json_is_null(value)) offer_setting(files, as_they_are[i], json_incref(value));
    }
    for (int i = 0; i < LM_COUNT_OF(roles); i++) {
        json_t *text = content_of(json_object_get(config, roles[i]));
        if (is_added_special(root, text)) offer_setting(files, roles[i], json_incref(text));
    }
    for (int i = 0; i < LM_COUNT_OF(lists); i++) {
        json_t *texts = json_array(), *entry;
        size_t index;
        json_array_foreach(json_object_get(config, lists[i]), index, entry) {
            if (is_added_special(root, content_of(entry))) json_array_append(texts, content_of(entry));
        }
        if (json_array_size(texts) > 0) offer_setting(files, lists[0], json_incref(texts));
        json_decref(texts);
    }
}

/* This file goes before a template in tokenizer_config.json. */
static lm_status read_chat_template(lm_tokenizer_files *files, const char *path, lm_error *err) {
    if (!lm_input_may_exist(path)) return LM_OK;
    char *text;
    int64_t bytes;
    LM_TRY(lm_read_text(&text, &bytes, path, LM_SMALL_JSON_BYTES / 8, err));
    offer_setting(files, "chat_template", lm_json_string(text));
    free(text);
    return LM_OK;
}

/* Only the end token enters the data, so a pad token, say, that the vocabulary lacks is simply left out. */
static lm_status read_special_tokens(lm_tokenizer_files *files, const json_t *root, const char *path, lm_error *err) {
    if (!lm_input_may_exist(path)) return LM_OK;
    json_t *config;
    LM_TRY(lm_json_load(&config, path, JSON_DECODE_INT_AS_REAL, err)); /* model_max_length may be 10^30 */
    lm_status status = LM_OK;
    for (int role = 0; role < LM_SPECIAL_TOKENS; role++) {
        const char *text = json_string_value(content_of(json_object_get(config, lm_special_token_keys[role].text)));
        if (!offer_special(files, role, text, root) && role == LM_TOKEN_EOS)
            status = lm_refuse(err, "%s: eos_token '%s' is not in the tokenizer beside it; mend or move this file",
                               path, text);
    }
    keep_settings(files, root, config);
    json_decref(config);
    return status;
}

static bool is_byte_tokenizer(const lm_tokenizer_files *files) {
    char *built_in = lm_byte_tokenizer_json();
    bool same = strcmp(built_in, files->json) == 0;
    free(built_in);
    return same;
}

/* `folder` is NULL where no files lie beside the tokenizer. */
static lm_status describe(lm_tokenizer_files *files, json_t *root, const char *path, const char *folder,
                          const char *eos_token, lm_error *err) {
    uint64_t checksum = lm_json_checksum(root);
    lm_tokenizer_json_settle_added(root);
    LM_TRY(lm_tokenizer_json_vocab_size(&files->vocab_size, root, path, err));
    for (int role = 0; role < LM_SPECIAL_TOKENS; role++)
        files->special[role].id = -1;
    if (!offer_special(files, LM_TOKEN_EOS, eos_token, root))
        return lm_refuse(err, "%s: has no token '%s'; give --eos_token as the vocabulary spells it", path, eos_token);
    if (folder) {
        LM_TRY(read_chat_template(files, lm_path_join(folder, "chat_template.jinja").text, err));
        LM_TRY(read_special_tokens(files, root, lm_path_join(folder, CONFIG_FILE).text, err));
        LM_TRY(read_special_tokens(files, root, lm_path_join(folder, "special_tokens_map.json").text, err));
    }
    offer_special(files, LM_TOKEN_EOS, lm_tokenizer_json_appended(root), root);
    if (is_byte_tokenizer(files)) offer_special(files, LM_TOKEN_EOS, LM_BYTE_TOKENIZER_END, root);
    int32_t end = files->special[LM_TOKEN_EOS].id;
    files->hash = XXH3_64bits_withSeed(&end, sizeof end, checksum);
    return LM_OK;
}

static lm_status read_json(lm_tokenizer_files *files, const char *path, lm_error *err) {
    LM_TRY(lm_read_text(&files->json, &files->json_bytes, path, LM_MAX_TOKENIZER_BYTES, err));
    if (strstr(files->json, "version https://git-lfs") == files->json)
        return lm_refuse(err, "%s: is a Git LFS pointer, not the tokenizer; run git lfs pull", path);
    if (lm_ends_with(path, ".model") && files->json[0] != '{')
        return lm_refuse(err, "%s: is a SentencePiece model; name the tokenizer.json that transformers saves", path);
    return LM_OK;
}

lm_status lm_tokenizer_files_parse(lm_tokenizer_files *files, json_t **root, const char *path, const char *eos_token,
                                   lm_error *err) {
    *files = (lm_tokenizer_files){.packed = lm_alloc(1, sizeof *files->packed)};
    *root = NULL;
    bool built_in = strcmp(path, LM_BYTE_TOKENIZER) == 0;
    lm_path file = !built_in && lm_is_folder(path) ? lm_path_join(path, TOKENIZER_FILE) : lm_path_of("%s", path);
    lm_path folder = lm_path_folder(file.text);
    lm_status status = LM_OK;
    if (built_in) {
        files->json = lm_byte_tokenizer_json();
        files->json_bytes = (int64_t)strlen(files->json);
    } else {
        status = read_json(files, file.text, err);
    }
    if (!status) status = lm_tokenizer_json_parse(root, files->json, files->json_bytes, file.text, err);
    if (!status) status = describe(files, *root, file.text, built_in ? NULL : folder.text, eos_token, err);
    if (status) lm_tokenizer_files_free(files);
    return status;
}

lm_status lm_tokenizer_files_load(lm_tokenizer_files *files, const char *path, const char *eos_token, lm_error *err) {
    json_t *root;
    lm_status status = lm_tokenizer_files_parse(files, &root, path, eos_token, err);
    json_decref(root);
    malloc_trim(0); /* a large vocabulary leaves 100 MB of small blocks, which no tensor would reuse */
    return status;
}

static json_t *transformers_config(const lm_tokenizer_files *files, const json_t *root) {
    /* Without model_input_names, transformers 4 adds token_type_ids, which a LLaMA's generate() rejects. */
    json_t *config =
        json_pack("{ss sb s[ss]}", "tokenizer_class", "PreTrainedTokenizerFast", "clean_up_tokenization_spaces", false,
                  "model_input_names", "input_ids", "attention_mask");
    /* transformers overwrites the pre-tokenizer's setting with the config's, which is false by default. */
    if (json_is_true(json_object_get(json_object_get(root, "pre_tokenizer"), "add_prefix_space")))
        json_object_set_new(config, "add_prefix_space", json_true());
    for (int role = 0; role < LM_SPECIAL_TOKENS; role++)
        if (files->special[role].text)
            json_object_set_new(config, lm_special_token_keys[role].text, lm_json_string(files->special[role].text));
    if (files->settings) json_object_update(config, files->settings);
    return config;
}

lm_status lm_tokenizer_files_save(const lm_tokenizer_files *files, const char *folder, lm_error *err) {
    if (!files->json) return LM_OK;
    lm_path path = lm_path_join(folder, TOKENIZER_FILE);
    json_t *root;
    LM_TRY(lm_tokenizer_json_parse(&root, files->json, files->json_bytes, path.text, err));
    json_t *config = transformers_config(files, root);
    json_decref(root);
    lm_status status = lm_write_file(path.text, files->json, files->json_bytes, err);
    if (!status) status = lm_json_save(lm_path_join(folder, CONFIG_FILE).text, config, err);
    json_decref(config);
    return status;
}

void lm_tokenizer_files_free(lm_tokenizer_files *files) {
    free(files->json);
    json_decref(files->settings);
    if (files->packed) free(files->packed->data);
    free(files->packed);
    for (int role = 0; role < LM_SPECIAL_TOKENS; role++)
        free(files->special[role].text);
    *files = (lm_tokenizer_files){0};
}
