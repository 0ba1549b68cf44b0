/* This file finds the tokens that transformers 5 adds to a tokenizer.json because the files beside it name them. */
#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/base/paths.h"
#include "common/formats/tokenizer_folder.h"
#include "common/formats/tokenizer_json.h"

/* Here `tokens` is always an object of text: entry of added_tokens, in the order in which new ones get their ids. */
static void put_token(json_t *tokens, json_t *entry, bool is_special) {
    json_t *content = lm_token_content(entry), *normalized = json_object_get(entry, "normalized");
    if (json_string_length(content) == 0) return;
    json_t *token = json_pack("{si sO}", "id", 0, "content", content);
    static const char *const flags[] = {"single_word", "lstrip", "rstrip"};
    for (int i = 0; i < LM_COUNT_OF(flags); i++)
        json_object_set_new(token, flags[i], json_boolean(lm_json_is_on(entry, flags[i])));
    json_object_set_new(token, "normalized", json_boolean(normalized ? json_is_true(normalized) : !is_special));
    json_t *earlier = json_object_get(tokens, json_string_value(content));
    json_object_set_new(token, "special", json_boolean(is_special || lm_json_is_on(earlier, "special")));
    json_object_set_new(tokens, json_string_value(content), token);
}

static void name_token(json_t *named, json_t *entry) {
    const char *text = json_string_value(lm_token_content(entry));
    if (text && !json_object_get(named, text)) json_object_set(named, text, entry);
}

static void name_sentinels(json_t *named, const json_t *config) {
    for (int i = 0; i < lm_tokenizer_sentinel_count(config); i++) {
        json_t *text = json_sprintf("<extra_id_%d>", i);
        name_token(named, text);
        json_decref(text);
    }
}

/* This gives an object of text: entry, for each special token that the settings name, in transformers' order. `map` is
 * special_tokens_map.json, where that counts. */
static json_t *named_tokens(const lm_tokenizer_folder *folder, json_t *map, const lm_tokenizer_class *known) {
    const json_t *config = folder->config;
    static const char *const roles[] = {"bos_token", "eos_token", "unk_token", "sep_token",
                                        "pad_token", "cls_token", "mask_token"};
    json_t *named = json_object(), *settings = json_loads(known ? known->default_tokens : "{}", 0, NULL), *entry;
    json_object_update(settings, (json_t *)config);
    json_object_update(settings, map);
    for (int i = 0; i < LM_COUNT_OF(roles); i++)
        name_token(named, json_object_get(settings, roles[i]));
    const char *key;
    json_object_foreach(settings, key, entry) {
        if (lm_ends_with(key, "_token")) name_token(named, entry);
    }
    json_object_foreach(json_object_get(settings, "extra_special_tokens"), key, entry) {
        name_token(named, entry);
    }
    json_t *list = lm_tokenizer_special_list(config);
    if (!json_is_array(list) && !folder->ignores_listed_specials) list = lm_tokenizer_special_list(map);
    size_t index;
    json_array_foreach(list, index, entry) {
        name_token(named, entry);
    }
    if (!json_is_array(list) && known && strcmp(known->name, "T5Tokenizer") == 0) name_sentinels(named, config);
    json_decref(settings);
    return named;
}

typedef struct {
    int64_t id;
    const char *key;
} numbered;

static int by_id(const void *a, const void *b) {
    int64_t first = ((const numbered *)a)->id, second = ((const numbered *)b)->id;
    return (first > second) - (first < second);
}

/* The ids, which are the object's keys or its values, give only an order. The caller frees the list. */
static numbered *sort_by_id(json_t *object) {
    numbered *list = lm_alloc((int64_t)json_object_size(object), sizeof *list), *next = list;
    const char *key;
    json_t *value;
    json_object_foreach(object, key, value) {
        *next++ = (numbered){json_is_integer(value) ? json_integer_value(value) : strtoll(key, NULL, 10), key};
    }
    qsort(list, json_object_size(object), sizeof *list, by_id);
    return list;
}

static lm_status add_decoder(json_t *tokens, json_t *decoder, const char *path, lm_error *err) {
    if (!json_is_object(decoder))
        return lm_refuse(err, "%s: added_tokens_decoder is not an object of ids and tokens; mend or remove it", path);
    numbered *list = sort_by_id(decoder);
    lm_status status = LM_OK;
    for (size_t i = 0; i < json_object_size(decoder) && !status; i++) {
        const char *key = list[i].key;
        json_t *entry = json_object_get(decoder, key);
        if (!*key || key[strspn(key, "0123456789")] || !json_is_string(json_object_get(entry, "content")))
            status = lm_refuse(err, "%s: added_tokens_decoder: '%.40s' needs to be an id with a content; mend it", path,
                               key);
        else
            put_token(tokens, entry, lm_json_is_on(entry, "special"));
    }
    free(list);
    return status;
}

/* added_tokens.json is an object of text: id, from before there was an added_tokens_decoder. */
static void add_older_list(json_t *tokens, json_t *ids, const json_t *named) {
    numbered *list = sort_by_id(ids);
    for (size_t i = 0; i < json_object_size(ids); i++) {
        json_t *text = json_string(list[i].key);
        if (!json_object_get(tokens, list[i].key)) put_token(tokens, text, json_object_get(named, list[i].key) != NULL);
        json_decref(text);
    }
    free(list);
}

static lm_status check_eos(const json_t *tokens, const json_t *root, const lm_tokenizer_folder *folder, lm_error *err) {
    json_t *in_config = lm_token_content(json_object_get(folder->config, "eos_token"));
    json_t *in_map = lm_token_content(json_object_get(folder->special_tokens, "eos_token"));
    const char *text = json_string_value(json_is_string(in_config) ? in_config : in_map);
    if (!text || json_object_get(tokens, text) || lm_tokenizer_json_find(root, text) >= 0) return LM_OK;
    const char *name = json_is_string(in_config) ? LM_TOKENIZER_CONFIG_FILE : "special_tokens_map.json";
    return lm_refuse(err, "%s: eos_token '%s' is not in the tokenizer beside it; mend or move this file",
                     lm_path_join(folder->path, name).text, text);
}

/* The list changes only if a token's id or flags do. Its order does not count. */
static void change_list(json_t *changes, json_t *tokens, const json_t *root) {
    json_t *list = json_array(), *token;
    const char *text;
    json_object_foreach(tokens, text, token) {
        json_array_append_new(list, json_copy(token));
    }
    json_t *changed = json_pack("{sO? so}", "model", json_object_get(root, "model"), "added_tokens", list);
    lm_tokenizer_json_settle_added(changed);
    json_t *before = lm_tokenizer_json_added_by_text(root), *after = lm_tokenizer_json_added_by_text(changed);
    if (!json_equal(before, after)) json_object_set(changes, "added_tokens", json_object_get(changed, "added_tokens"));
    json_decref(before);
    json_decref(after);
    json_decref(changed);
}

lm_status lm_tokenizer_change_tokens(json_t *changes, const lm_tokenizer_folder *folder, const json_t *root,
                                     bool may_add_eos, lm_error *err) {
    const lm_tokenizer_class *known = lm_tokenizer_class_of(folder, root);
    json_t *decoder = json_object_get(folder->config, "added_tokens_decoder"), *entry;
    json_t *named = named_tokens(folder, decoder ? NULL : folder->special_tokens, known);
    /* A class that builds its own tokenizer knows only the tokens of added_tokens_decoder. */
    json_t *tokens = known && decoder ? json_object() : lm_tokenizer_json_added_by_text(root);
    lm_status status = LM_OK;
    if (decoder)
        status = add_decoder(tokens, decoder, lm_path_join(folder->path, LM_TOKENIZER_CONFIG_FILE).text, err);
    else
        add_older_list(tokens, folder->added_tokens, named);
    if (!status && !may_add_eos) status = check_eos(tokens, root, folder, err);
    const char *text;
    json_object_foreach(named, text, entry) {
        if (!json_object_get(tokens, text)) put_token(tokens, entry, true);
    }
    if (!status) change_list(changes, tokens, root);
    json_decref(tokens);
    json_decref(named);
    return status;
}
