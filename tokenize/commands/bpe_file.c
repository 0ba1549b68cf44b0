#include "tokenize/commands/bpe_file.h"

#include <stdlib.h>

#include "common/base/output.h"
#include "common/base/ownership.h"
#include "common/formats/byte_tokenizer.h"
#include "common/formats/checkpoint.h"
#include "common/formats/file_hash.h"
#include "common/formats/tokenizer_files.h"
#include "common/formats/tokenizer_json.h"
#include "common/formats/weight_files.h"

/* transformers reads these from a folder. The first is the tokenizer itself, and we write the first two. */
static const char *const FILES[] = {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json",
                                    "added_tokens.json"};

void lm_order_bytes(uint8_t token_of_byte[LM_BYTE_TOKENS]) {
    lm_byte_spelling spellings[LM_BYTE_TOKENS];
    for (int byte = 0; byte < LM_BYTE_TOKENS; byte++)
        spellings[byte] = lm_byte_level_spelling(byte);
    for (int byte = 0; byte < LM_BYTE_TOKENS; byte++) {
        token_of_byte[byte] = 0;
        for (int other = 0; other < LM_BYTE_TOKENS; other++)
            token_of_byte[byte] += strcmp(spellings[other].text, spellings[byte].text) < 0;
    }
}

/* Merges are written as "left right", which every version of the library reads. No spelling holds a space. */
static json_t *make_model(const lm_learnt_merges *learnt, const json_t *specials) {
    int64_t token_count = LM_BYTE_TOKENS + learnt->count;
    char **spellings = lm_alloc(token_count, sizeof *spellings);
    uint8_t token_of_byte[LM_BYTE_TOKENS];
    lm_order_bytes(token_of_byte);
    for (int byte = 0; byte < LM_BYTE_TOKENS; byte++)
        spellings[token_of_byte[byte]] = lm_format("%s", lm_byte_level_spelling(byte).text);

    json_t *merges = json_array(), *vocab = json_object();
    for (int64_t i = 0; i < learnt->count; i++) {
        const char *left = spellings[learnt->merges[i].left], *right = spellings[learnt->merges[i].right];
        spellings[LM_BYTE_TOKENS + i] = lm_format("%s%s", left, right);
        json_array_append_new(merges, json_sprintf("%s %s", left, right));
    }
    json_int_t id = 0;
    for (size_t i = 0; i < json_array_size(specials); i++)
        json_object_set_new(vocab, json_string_value(json_array_get(specials, i)), json_integer(id++));
    for (int64_t i = 0; i < token_count; i++) {
        json_object_set_new(vocab, spellings[i], json_integer(id++));
        free(spellings[i]);
    }
    free(spellings);
    return json_pack("{ss sn sn sn sn sb sb so so}", "type", "BPE", "dropout", "unk_token", "continuing_subword_prefix",
                     "end_of_word_suffix", "fuse_unk", false, "byte_fallback", false, "vocab", vocab, "merges", merges);
}

static json_t *byte_level(void) {
    return json_pack("{ss sb sb sb}", "type", "ByteLevel", "add_prefix_space", false, "trim_offsets", false,
                     "use_regex", true);
}

static json_t *make_tokenizer(json_t *model, const json_t *specials) {
    json_t *added = json_array();
    for (size_t id = 0; id < json_array_size(specials); id++)
        json_array_append_new(added, json_pack("{si sO sb sb sb sb sb}", "id", (int)id, "content",
                                               json_array_get(specials, id), "single_word", false, "lstrip", false,
                                               "rstrip", false, "normalized", false, "special", true));
    return json_pack("{ss sn sn so sn so so so sO}", "version", "1.0", "truncation", "padding", "added_tokens", added,
                     "normalizer", "pre_tokenizer", byte_level(), "post_processor", byte_level(), "decoder",
                     byte_level(), "model", model);
}

static lm_status check_specials_kept_their_ids(const json_t *model, const json_t *specials, lm_error *err) {
    for (size_t id = 0; id < json_array_size(specials); id++) {
        const char *text = json_string_value(json_array_get(specials, id));
        if (json_integer_value(json_object_get(json_object_get(model, "vocab"), text)) != (json_int_t)id)
            return lm_refuse(err, "the special token '%s' is also the spelling of an ordinary token; choose another",
                             text);
    }
    return LM_OK;
}

/* A tokenizer is ours if building a tokenizer around its model and its special tokens gives the very same one. */
static lm_status prove_tokenizer(json_t *root) {
    json_t *model = json_object_get(root, "model"), *specials = json_array(), *token;
    size_t index;
    json_array_foreach(json_object_get(root, "added_tokens"), index, token) {
        json_array_append(specials, json_object_get(token, "content"));
    }
    json_t *rebuilt = model ? make_tokenizer(model, specials) : NULL;
    bool same = rebuilt && lm_json_checksum(rebuilt) == lm_json_checksum(root);
    json_decref(rebuilt);
    json_decref(specials);
    return lm_proved_if(same);
}

/* Any other key, such as a chat template, is the user's. */
static lm_status prove_config(json_t *config) {
    return lm_proved_if(json_unpack_ex(config, NULL, JSON_VALIDATE_ONLY | JSON_STRICT, "{so so so so}",
                                       "tokenizer_class", "clean_up_tokenization_spaces", "model_input_names",
                                       "eos_token") == 0);
}

/* Beside weights, even a tokenizer that was trained here is that model's copy. */
static lm_status prove_file(const char *path, const void *name, lm_error *err) {
    lm_path folder = lm_path_folder(path);
    if (lm_weight_files_exist(folder.text) || lm_checkpoint_is_recognised(folder.text)) return LM_BAD_INPUT;
    char *text;
    int64_t bytes;
    json_t *root;
    LM_TRY(lm_read_text(&text, &bytes, path, LM_MAX_TOKENIZER_BYTES, err));
    lm_status status = lm_tokenizer_json_parse(&root, text, bytes, path, err);
    if (!status)
        status = name == FILES[0] ? prove_tokenizer(root) : name == FILES[1] ? prove_config(root) : LM_BAD_INPUT;
    json_decref(root);
    free(text);
    return status;
}

lm_status lm_bpe_file_check_replaceable(const char *folder, lm_error *err) {
    for (int i = 0; i < LM_COUNT_OF(FILES); i++)
        LM_TRY(lm_check_replaceable(
            lm_path_join(folder, FILES[i]).text,
            (lm_proof){"what lm-tokenize train wrote there", "choose another --output", prove_file, FILES[i]}, err));
    return LM_OK;
}

static bool holds_text(const char *path, const char *text) {
    char *found;
    int64_t bytes;
    lm_error unused;
    bool same = lm_read_text(&found, &bytes, path, LM_MAX_TOKENIZER_BYTES, &unused) == LM_OK && !strcmp(found, text);
    free(found);
    return same;
}

/* Token files and models made with the old tokenizer are of no use without it. */
static lm_status move_other_tokenizer_aside(const char *folder, const char *json, lm_error *err) {
    if (holds_text(lm_path_join(folder, FILES[0]).text, json)) return LM_OK;
    for (int i = 0; i < LM_COUNT_OF(FILES); i++) {
        lm_path path = lm_path_join(folder, FILES[i]);
        if (lm_path_exists(path.text)) LM_TRY(lm_move_aside(path.text, err));
    }
    return LM_OK;
}

lm_status lm_bpe_file_save(const char *folder, const lm_learnt_merges *learnt, const json_t *specials,
                           const char *eos_token, lm_error *err) {
    json_t *model = make_model(learnt, specials), *root = make_tokenizer(model, specials);
    lm_tokenizer_files files = {.json = lm_json_text(root, JSON_INDENT(2))};
    files.json_bytes = (int64_t)strlen(files.json);
    files.special[LM_TOKEN_EOS].text = lm_format("%s", eos_token);
    lm_status status = check_specials_kept_their_ids(model, specials, err);
    json_decref(model);
    json_decref(root);
    if (!status) status = lm_bpe_file_check_replaceable(folder, err);
    if (!status) status = move_other_tokenizer_aside(folder, files.json, err);
    if (!status) status = lm_tokenizer_files_save(&files, folder, err);
    lm_tokenizer_files_free(&files);
    return status;
}
