#include "convert/ownership.h"

#include <fnmatch.h>
#include <string.h>

#include "common/base/ownership.h"
#include "convert/card.h"

bool lm_is_weights_name(const char *name) {
    return strcmp(name, LM_WEIGHTS_FILE) == 0 || strcmp(name, LM_WEIGHTS_INDEX) == 0 ||
           fnmatch("model-[0-9][0-9][0-9][0-9][0-9]-of-[0-9][0-9][0-9][0-9][0-9].safetensors", name, 0) == 0;
}

lm_path lm_export_draft_stem(const char *output) {
    return lm_path_join(output, "export");
}

lm_path lm_export_earlier_config(const char *draft) {
    return lm_path_join(draft, "earlier-" LM_CONFIG_FILE);
}

static lm_status checksum_of(json_t **checksum, const char *path, lm_error *err) {
    uint64_t hash;
    LM_TRY(lm_whole_file_checksum(&hash, path, err));
    *checksum = lm_json_hash(hash);
    return LM_OK;
}

lm_status lm_export_list_files(const char *draft, lm_error *err) {
    lm_path path = lm_path_join(draft, LM_CONFIG_FILE);
    lm_path_list names;
    json_t *config;
    LM_TRY(lm_json_load(&config, path.text, 0, err));
    json_t *files = json_object(), *checksum;
    lm_status status = lm_list_folder(&names, draft, "*") ? LM_OK : lm_write_failure(draft, err);
    for (int64_t i = 0; i < names.count && !status; i++) {
        if (strcmp(names.items[i], LM_CONFIG_FILE) == 0 || strcmp(names.items[i], LM_CARD_FILE) == 0) continue;
        status = checksum_of(&checksum, lm_path_join(draft, names.items[i]).text, err);
        if (!status) json_object_set_new(files, names.items[i], checksum);
    }
    json_object_del(config, LM_CHECKSUM_KEY);
    json_object_set_new(config, LM_EXPORT_FILES_KEY, files);
    json_object_set_new(config, LM_CHECKSUM_KEY, lm_json_hash(lm_json_checksum(config)));
    if (!status) status = lm_json_save(path.text, config, err);
    json_decref(config);
    lm_path_list_free(&names);
    return status;
}

/* The first release listed no files, so its config vouches for all that an export has. A checkpoint's config looks the
 * same, but has no generation config beside it. */
static lm_status prove_by_config(const char *path, const char *config_path, lm_error *err) {
    json_t *config, *checksum = NULL;
    LM_TRY(lm_proved_if(lm_model_config_is_ours(config_path)));
    LM_TRY(lm_json_load(&config, config_path, 0, err));
    const json_t *files = json_object_get(config, LM_EXPORT_FILES_KEY);
    const json_t *listed = json_object_get(files, lm_path_name(path).text);
    lm_status status = listed ? checksum_of(&checksum, path, err) : LM_OK;
    bool is_proved = !json_object_get(config, LM_CHECKSUM_KEY)
                         ? lm_path_exists(lm_path_join(lm_path_folder(path).text, LM_GENERATION_FILE).text)
                         : files && (strcmp(path, config_path) == 0 || json_equal(listed, checksum));
    json_decref(checksum);
    json_decref(config);
    return status ? status : lm_proved_if(is_proved);
}

static lm_status prove_file(const char *path, const void *output, lm_error *err) {
    lm_status status = prove_by_config(path, lm_path_join(output, LM_CONFIG_FILE).text, err);
    if (strcmp(lm_path_name(path).text, LM_CONFIG_FILE) == 0) return status;
    lm_path_list drafts;
    lm_list_folder(&drafts, output, "export.partial-[0-9]*");
    for (int64_t i = 0; i < drafts.count && status == LM_BAD_INPUT; i++) {
        lm_path draft = lm_path_join(output, drafts.items[i]);
        status = prove_by_config(path, lm_path_join(draft.text, LM_CONFIG_FILE).text, err);
        if (status == LM_BAD_INPUT) status = prove_by_config(path, lm_export_earlier_config(draft.text).text, err);
    }
    lm_path_list_free(&drafts);
    return status;
}

static lm_status check_file(const char *output, const char *name, lm_error *err) {
    return lm_check_replaceable(lm_path_join(output, name).text,
                                (lm_proof){"as an earlier export left it", "name another folder", prove_file, output},
                                err);
}

lm_status lm_export_check_replaceable(const char *output, bool has_tokenizer, lm_error *err) {
    LM_TRY(check_file(output, LM_CONFIG_FILE, err));
    LM_TRY(check_file(output, LM_GENERATION_FILE, err));
    if (has_tokenizer) {
        LM_TRY(check_file(output, "tokenizer.json", err));
        LM_TRY(check_file(output, "tokenizer_config.json", err));
    }
    lm_path_list names;
    lm_status status = lm_list_folder(&names, output, "*") ? LM_OK : lm_write_failure(output, err);
    for (int64_t i = 0; i < names.count && !status; i++)
        if (lm_is_weights_name(names.items[i])) status = check_file(output, names.items[i], err);
    lm_path_list_free(&names);
    return status;
}
