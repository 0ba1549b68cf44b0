#include "common/formats/tokenizer_folder.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/files.h"
#include "common/base/paths.h"
#include "common/base/spelling.h"
#include "common/formats/checkpoint.h"
#include "common/formats/tokenizer_json.h"

/* Integers are read as reals, since model_max_length may be 10^30. */
static lm_status load_if_there(json_t **file, const char *folder, const char *name, lm_error *err) {
    lm_path path = lm_path_join(folder, name);
    if (!lm_input_may_exist(path.text)) return LM_OK;
    LM_TRY(lm_json_load(file, path.text, JSON_DECODE_INT_AS_REAL, err));
    lm_json_restore_integers(*file);
    return LM_OK;
}

static lm_status add_template(json_t *templates, const char *name, const char *path, lm_error *err) {
    if (!lm_input_may_exist(path)) return LM_OK;
    char *text;
    int64_t bytes;
    LM_TRY(lm_read_text(&text, &bytes, path, LM_SMALL_JSON_BYTES / 8, err));
    json_array_append_new(templates,
                          json_pack("{so so}", "name", lm_json_string(name), "template", lm_json_string(text)));
    free(text);
    return LM_OK;
}

static lm_status read_chat_templates(lm_tokenizer_folder *folder, lm_error *err) {
    json_t *templates = json_array();
    lm_path more = lm_path_join(folder->path, "additional_chat_templates");
    lm_path_list names = {0};
    lm_status status = add_template(templates, "default", lm_path_join(folder->path, "chat_template.jinja").text, err);
    if (lm_is_folder(more.text)) lm_list_folder(&names, more.text, "*.jinja");
    for (int64_t i = 0; i < names.count && !status; i++)
        status = add_template(templates, lm_path_stem(names.items[i]).text,
                              lm_path_join(more.text, names.items[i]).text, err);
    folder->chat_template =
        json_incref(names.count > 0 ? templates : json_object_get(json_array_get(templates, 0), "template"));
    lm_path_list_free(&names);
    json_decref(templates);
    return status;
}

lm_status lm_tokenizer_folder_read(lm_tokenizer_folder *folder, const char *path, lm_error *err) {
    *folder = (lm_tokenizer_folder){.path = path};
    LM_TRY(read_chat_templates(folder, err));
    LM_TRY(load_if_there(&folder->config, path, LM_TOKENIZER_CONFIG_FILE, err));
    LM_TRY(load_if_there(&folder->special_tokens, path, "special_tokens_map.json", err));
    LM_TRY(load_if_there(&folder->added_tokens, path, "added_tokens.json", err));
    /* A config.json that is no JSON belongs to something else in the folder. */
    lm_status status = load_if_there(&folder->model, path, LM_CONFIG_FILE, err);
    return status == LM_BAD_INPUT ? LM_OK : status;
}

void lm_tokenizer_folder_free(lm_tokenizer_folder *folder) {
    json_decref(folder->config);
    json_decref(folder->special_tokens);
    json_decref(folder->added_tokens);
    json_decref(folder->model);
    json_decref(folder->chat_template);
    json_decref(folder->default_tokens);
    *folder = (lm_tokenizer_folder){0};
}

static const char NOT_CARRIED[] =
    /* lm_tokenizer_files has members for these. */
    "eos_token bos_token pad_token unk_token split_special_tokens " LM_DOCUMENT_END_KEY " " LM_POST_PROCESSOR_KEY
    /* These would let transformers give other ids or text than tokenizer.json does. */
    " tokenizer_class auto_map backend init_inputs fast_tokenizer_files from_slow model_input_names "
    "clean_up_tokenization_spaces clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output "
    /* These describe the machine that saved the files. */
    "name_or_path is_local local_files_only";

static void add_settings(json_t *settings, json_t *file) {
    const char *key;
    json_t *value;
    json_object_foreach(file, key, value) {
        if (json_is_null(value) || lm_is_listed(NOT_CARRIED, key) || lm_ends_with(key, "_file")) continue;
        if (json_is_real(value) && strcmp(key, "model_max_length") == 0) continue; /* A limit of 10^30 means none. */
        /* transformers 5 reads the list under either name, and 4 only under the older. */
        bool is_list = json_is_array(value) && strcmp(key, "extra_special_tokens") == 0;
        const char *name = is_list ? "additional_special_tokens" : key;
        bool is_empty =
            (json_is_array(value) || json_is_object(value)) && json_array_size(value) + json_object_size(value) == 0;
        if (!is_empty && (is_list || !json_object_get(settings, name))) json_object_set(settings, name, value);
    }
}

json_t *lm_tokenizer_folder_settings(const lm_tokenizer_folder *folder) {
    json_t *settings = json_object();
    if (folder->chat_template) json_object_set(settings, "chat_template", folder->chat_template);
    add_settings(settings, folder->config);
    add_settings(settings, folder->special_tokens);
    /* Saving fills it in again from tokenizer.json. */
    if (json_object_get(settings, "added_tokens_decoder"))
        json_object_set_new(settings, "added_tokens_decoder", json_object());
    if (json_object_size(settings) > 0) return settings;
    json_decref(settings);
    return NULL;
}
