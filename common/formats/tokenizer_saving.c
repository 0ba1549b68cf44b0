/* This file writes a tokenizer into a checkpoint or an export, so that transformers gives the ids that lmsuite
 * gives. */
#include <malloc.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/output.h"
#include "common/formats/file_hash.h"
#include "common/formats/tokenizer_files.h"
#include "common/formats/tokenizer_folder.h"
#include "common/formats/tokenizer_json.h"

/* transformers would make an added token of any other text that the config names, and then split documents at it. */
static bool is_added(const json_t *added, json_t *entry) {
    const char *text = json_string_value(lm_token_content(entry));
    return text && json_object_get(added, text);
}

/* `value` names a token, or is a list or an object of such. This gives NULL if none of them is an added token. */
static json_t *added_among(json_t *value, const json_t *added) {
    if (json_is_string(lm_token_content(value)))
        return is_added(added, value) ? json_incref(lm_token_content(value)) : NULL;
    json_t *kept = json_is_array(value) ? json_array() : json_object(), *entry;
    const char *key;
    size_t index;
    json_array_foreach(value, index, entry) {
        if (is_added(added, entry)) json_array_append(kept, lm_token_content(entry));
    }
    json_object_foreach(value, key, entry) {
        if (is_added(added, entry)) json_object_set(kept, key, lm_token_content(entry));
    }
    if (json_array_size(kept) + json_object_size(kept) > 0) return kept;
    json_decref(kept);
    return NULL;
}

static json_t *added_tokens_decoder(json_t *added) {
    json_t *decoder = json_object(), *token;
    const char *text;
    json_object_foreach(added, text, token) {
        if (strstr(text, LM_NUL_IN_KEY)) continue;
        json_t *entry = json_copy(token);
        json_object_del(entry, "id");
        json_object_set_new(decoder, lm_path_of("%d", lm_tokenizer_json_id(json_object_get(token, "id"))).text, entry);
    }
    return decoder;
}

static void add_settings(json_t *config, json_t *settings, json_t *added) {
    const char *key;
    json_t *value;
    json_object_foreach(settings, key, value) {
        bool names_tokens = (lm_ends_with(key, "_token") || lm_ends_with(key, "_special_tokens")) &&
                            (json_is_string(value) || json_is_object(value) || json_is_array(value));
        json_t *kept = strcmp(key, "added_tokens_decoder") == 0 ? added_tokens_decoder(added)
                       : names_tokens                           ? added_among(value, added)
                                                                : json_incref(value);
        if (kept) json_object_set_new(config, key, kept);
    }
}

static void add_special_tokens(json_t *config, const lm_tokenizer_files *files, const json_t *added) {
    for (int role = 0; role < LM_SPECIAL_TOKENS; role++) {
        const char *text = role == LM_TOKEN_EOS ? lm_tokenizer_model_eos(files)->text : files->special[role].text;
        if (text && json_object_get(added, text))
            json_object_set_new(config, lm_special_token_keys[role].text, lm_json_string(text));
    }
    const char *end = files->special[LM_TOKEN_EOS].text;
    if (end && (files->model_eos.text || !json_object_get(added, end)))
        json_object_set_new(config, LM_DOCUMENT_END_KEY, lm_json_string(end));
}

static json_t *transformers_config(const lm_tokenizer_files *files, const json_t *root) {
    /* Without model_input_names, transformers 4 adds token_type_ids, which a LLaMA's generate() rejects. */
    json_t *config =
        json_pack("{ss sb s[ss]}", "tokenizer_class", "PreTrainedTokenizerFast", "clean_up_tokenization_spaces", false,
                  "model_input_names", "input_ids", "attention_mask");
    json_t *added = lm_tokenizer_json_added_by_text(root);
    add_special_tokens(config, files, added);
    add_settings(config, files->settings, added);
    json_decref(added);
    if (files->splits_special_tokens) json_object_set_new(config, "split_special_tokens", json_true());

    /* transformers 4 and Qwen2Tokenizer overwrite the pre-tokenizer's setting with this one, which is false by default.
     */
    bool is_overwritten =
        json_object_get(json_object_get(root, "pre_tokenizer"), "add_prefix_space") || lm_tokenizer_is_qwens(root);
    bool adds_prefix = lm_tokenizer_adds_prefix_space(root);
    if (is_overwritten && (adds_prefix || json_object_get(config, "add_prefix_space")))
        json_object_set_new(config, "add_prefix_space", json_boolean(adds_prefix));
    return config;
}

/* This gives the text of a tokenizer.json that appends nothing to a prompt, or NULL if the file is such. */
static char *fit_for_prompts(json_t *config, const lm_tokenizer_files *files, const json_t *root) {
    /* Qwen2Tokenizer would add a default for each role that is not stated. */
    for (int role = 0; role < LM_SPECIAL_TOKENS && lm_tokenizer_is_qwens(root); role++)
        if (!json_object_get(config, lm_special_token_keys[role].text))
            json_object_set_new(config, lm_special_token_keys[role].text, json_null());
    if (json_object_get(config, "add_eos_token")) json_object_set_new(config, "add_eos_token", json_false());

    json_t *processor = json_object_get(root, "post_processor"), *open = lm_post_processor_without_suffix(processor);
    if (!open) return NULL;
    json_object_set(config, LM_POST_PROCESSOR_KEY, processor);
    lm_json_restore_integers(processor);
    char *text = lm_tokenizer_json_replace(files->json, "post_processor", open);
    json_decref(open);
    return text;
}

static lm_status write_both(const char *text, json_t *config, const char *folder, lm_error *err) {
    LM_TRY(lm_write_file(lm_path_join(folder, LM_TOKENIZER_FILE).text, text, (int64_t)strlen(text), err));
    return lm_json_save(lm_path_join(folder, LM_TOKENIZER_CONFIG_FILE).text, config, err);
}

lm_status lm_tokenizer_files_prepare(lm_prepared_tokenizer *prepared, const lm_tokenizer_files *files, lm_error *err) {
    json_t *root;
    LM_TRY(lm_tokenizer_json_parse(&root, files->json, files->json_bytes, LM_TOKENIZER_FILE, err));
    *prepared = (lm_prepared_tokenizer){files->json, lm_json_checksum(root)};
    lm_tokenizer_json_settle_added(root);
    prepared->config = transformers_config(files, root);
    json_decref(root);
    return LM_OK;
}

lm_status lm_tokenizer_files_save_prepared(const lm_prepared_tokenizer *prepared, const char *folder, lm_error *err) {
    return write_both(prepared->json, prepared->config, folder, err);
}

static lm_status save(const lm_tokenizer_files *files, const char *folder, bool is_export, bool *is_qwens,
                      lm_error *err) {
    lm_path path = lm_path_join(folder, LM_TOKENIZER_FILE);
    json_t *root;
    LM_TRY(lm_tokenizer_json_parse(&root, files->json, files->json_bytes, path.text, err));
    lm_tokenizer_json_settle_added(root);
    json_t *config = transformers_config(files, root);
    char *for_prompts = is_export ? fit_for_prompts(config, files, root) : NULL;
    *is_qwens = lm_tokenizer_is_qwens(root);
    json_decref(root);
    lm_status status = write_both(for_prompts ? for_prompts : files->json, config, folder, err);
    free(for_prompts);
    json_decref(config);
    return status;
}

lm_status lm_tokenizer_files_save(const lm_tokenizer_files *files, const char *folder, lm_error *err) {
    return files->json ? save(files, folder, false, &(bool){false}, err) : LM_OK;
}

lm_status lm_tokenizer_files_export(const lm_tokenizer_files *files, const char *folder, bool *fits_qwen2,
                                    lm_error *err) {
    *fits_qwen2 = true;
    if (!files->json) return LM_OK;
    lm_status status = save(files, folder, true, fits_qwen2, err);
    malloc_trim(0); /* The parsed vocabulary leaves small blocks, which no tensor would reuse. */
    return status;
}
