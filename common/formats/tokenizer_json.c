#include "common/formats/tokenizer_json.h"

#include <string.h>

lm_status lm_tokenizer_json_parse(json_t **root, const char *text, int64_t bytes, const char *path, lm_error *err) {
    return lm_json_parse(root, text, bytes, JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL, path, err);
}

/* Unigram's is a list of [text, score] in id order; every other model's is an object of text: id. */
static json_t *vocab_of(const json_t *root) {
    return json_object_get(json_object_get(root, "model"), "vocab");
}

int32_t lm_tokenizer_json_id(const json_t *value) {
    int64_t id;
    return lm_json_whole_number(value, &id) && id >= 0 && id < INT32_MAX ? (int32_t)id : -1;
}

static bool cover_id(int64_t *size, const json_t *value) {
    int32_t id = lm_tokenizer_json_id(value);
    if (id >= *size) *size = id + 1;
    return id >= 0;
}

lm_status lm_tokenizer_json_vocab_size(int64_t *size, const json_t *root, const char *path, lm_error *err) {
    json_t *vocab = vocab_of(root), *value;
    if (json_array_size(vocab) + json_object_size(vocab) == 0)
        return lm_refuse(err, "%s: has no model.vocab, so it is not a tokenizer.json; name that file or its folder",
                         path);
    *size = (int64_t)json_array_size(vocab);
    const char *text;
    json_object_foreach(vocab, text, value) {
        if (!cover_id(size, value))
            return lm_refuse(err, "%s: model.vocab: '%s' has no valid id; copy the file again", path, text);
    }
    size_t index;
    json_array_foreach(json_object_get(root, "added_tokens"), index, value) {
        if (!cover_id(size, json_object_get(value, "id")))
            return lm_refuse(err, "%s: added_tokens[%zu] has no valid id; copy the file again", path, index);
    }
    return LM_OK;
}

static bool is_text(const json_t *value, const char *text) {
    return json_is_string(value) && json_string_length(value) == strlen(text) &&
           strcmp(json_string_value(value), text) == 0;
}

int32_t lm_tokenizer_json_find(const json_t *root, const char *text) {
    json_t *vocab = vocab_of(root), *token;
    size_t index;
    json_array_foreach(json_object_get(root, "added_tokens"), index, token) {
        if (is_text(json_object_get(token, "content"), text)) return lm_tokenizer_json_id(json_object_get(token, "id"));
    }
    for (index = json_array_size(vocab); index-- > 0;) /* of equal pieces, the last counts */
        if (is_text(json_array_get(json_array_get(vocab, index), 0), text)) return (int32_t)index;
    return lm_tokenizer_json_id(json_object_get(vocab, text));
}

static json_t *last_item(const json_t *array) {
    return json_array_size(array) ? json_array_get(array, json_array_size(array) - 1) : NULL;
}

static const char *appended_by(const json_t *processor) {
    json_t *separator = json_object_get(processor, "sep"); /* BertProcessing and RobertaProcessing */
    if (separator) return json_string_value(json_array_get(separator, 0));
    json_t *last = json_object_get(last_item(json_object_get(processor, "single")), "SpecialToken");
    const char *name = json_string_value(json_object_get(last, "id"));
    json_t *special = name ? json_object_get(json_object_get(processor, "special_tokens"), name) : NULL;
    return json_string_value(last_item(json_object_get(special, "tokens")));
}

const char *lm_tokenizer_json_appended(const json_t *root) {
    json_t *processor = json_object_get(root, "post_processor"), *sequence = json_object_get(processor, "processors");
    const char *text = appended_by(processor);
    for (size_t index = json_array_size(sequence); !text && index-- > 0;)
        text = appended_by(json_array_get(sequence, index));
    return text;
}
