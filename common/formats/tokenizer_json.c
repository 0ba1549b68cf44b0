#include "common/formats/tokenizer_json.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"

static const char ESCAPED_NUL[] = "\\u0000";

/* This returns where the string that opens at `at` ends, past its quote. */
static int64_t string_end(const char *text, int64_t bytes, int64_t at) {
    for (at++; at < bytes && text[at] != '"';)
        at += text[at] == '\\' ? 2 : 1;
    return at < bytes ? at + 1 : bytes;
}

/* This copies the text with LM_NUL_IN_KEY in its keys, and returns the new length. */
static int64_t rewrite_keys(char *out, const char *text, int64_t bytes) {
    const int64_t escape_bytes = sizeof ESCAPED_NUL - 1, stand_in_bytes = sizeof LM_NUL_IN_KEY - 1;
    int64_t length = 0;
    for (int64_t at = 0; at < bytes;) {
        int64_t end = text[at] == '"' ? string_end(text, bytes, at) : at + 1;
        bool is_key = text[at] == '"' && text[end + (int64_t)strspn(text + end, " \t\r\n")] == ':';
        while (at < end) {
            bool is_nul = is_key && strncmp(text + at, ESCAPED_NUL, (size_t)escape_bytes) == 0;
            int64_t plain_bytes = text[at] == '\\' && at + 1 < end ? 2 : 1;
            memcpy(out + length, is_nul ? LM_NUL_IN_KEY : text + at, (size_t)(is_nul ? stand_in_bytes : plain_bytes));
            length += is_nul ? stand_in_bytes : plain_bytes;
            at += is_nul ? escape_bytes : plain_bytes;
        }
    }
    return length;
}

lm_status lm_tokenizer_check_not_pointer(lm_span file, const char *path, lm_error *err) {
    if (!lm_span_starts_with(file, lm_span_of("version https://git-lfs"))) return LM_OK;
    return lm_refuse(err, "%s: is a Git LFS pointer, not the tokenizer; run git lfs pull", path);
}

lm_status lm_tokenizer_json_parse(json_t **root, const char *text, int64_t bytes, const char *path, lm_error *err) {
    char *rewritten = strstr(text, ESCAPED_NUL) ? lm_alloc(2 * bytes + 1, 1) : NULL;
    if (rewritten) bytes = rewrite_keys(rewritten, text, bytes);
    lm_status status =
        lm_json_parse(root, rewritten ? rewritten : text, bytes, JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL, path, err);
    free(rewritten);
    return status;
}

/* Unigram's vocabulary is a list of [text, score] in id order; every other model's is an object of text: id. */
static json_t *vocab_of(const json_t *root) {
    return json_object_get(json_object_get(root, "model"), "vocab");
}

/* This returns a string as a key spells it. The caller frees it. */
static char *key_of(const json_t *string) {
    size_t bytes = json_string_length(string);
    char *key = lm_alloc((int64_t)bytes + 1, sizeof LM_NUL_IN_KEY), *end = key;
    for (const char *text = json_string_value(string); bytes > 0; bytes--, text++) {
        if (*text)
            *end++ = *text;
        else
            end = stpcpy(end, LM_NUL_IN_KEY);
    }
    return key;
}

/* This returns an object of text: id, for those added tokens that a Unigram model has too. Others have null. */
static json_t *find_among_pieces(const json_t *tokens, const json_t *vocab) {
    json_t *ids = json_object(), *item;
    size_t index;
    json_array_foreach(tokens, index, item) {
        char *key = key_of(json_object_get(item, "content"));
        json_object_set_new(ids, key, json_null());
        free(key);
    }
    json_array_foreach(vocab, index, item) {
        char *key = key_of(json_array_get(item, 0));
        if (json_object_get(ids, key)) json_object_set_new(ids, key, json_real((double)index));
        free(key);
    }
    return ids;
}

void lm_tokenizer_json_settle_added(json_t *root) {
    json_t *tokens = json_object_get(root, "added_tokens"), *vocab = vocab_of(root), *token;
    json_t *ids = find_among_pieces(tokens, vocab), *specials = json_object(), *kept = json_array();
    size_t index, next_id = json_array_size(vocab) + json_object_size(vocab);
    json_array_foreach(tokens, index, token) {
        json_t *content = json_object_get(token, "content");
        if (json_is_string(content) && json_string_length(content) == 0) continue;
        json_array_append(kept, token);
        if (!json_is_string(content) || lm_tokenizer_json_id(json_object_get(token, "id")) < 0) continue;
        char *key = key_of(content);
        json_t *in_model = json_object_get(vocab, key);
        if (json_is_null(json_object_get(ids, key)))
            json_object_set_new(ids, key, in_model ? json_incref(in_model) : json_real((double)next_id++));
        json_object_set(token, "id", json_object_get(ids, key));
        if (lm_json_is_on(token, "special")) json_object_set_new(specials, key, json_true());
        json_object_set_new(token, "special", json_boolean(json_object_get(specials, key)));
        free(key);
    }
    json_decref(ids);
    json_decref(specials);
    json_object_set_new(root, "added_tokens", kept);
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
    for (index = json_array_size(vocab); index-- > 0;) /* Of equal pieces, the last counts. */
        if (is_text(json_array_get(json_array_get(vocab, index), 0), text)) return (int32_t)index;
    return lm_tokenizer_json_id(json_object_get(vocab, text));
}

const char *lm_tokenizer_json_token(const json_t *root, int32_t id) {
    json_t *value;
    const char *text;
    size_t index;
    if (id < 0) return NULL;
    json_array_foreach(json_object_get(root, "added_tokens"), index, value) {
        if (lm_tokenizer_json_id(json_object_get(value, "id")) == id)
            return json_string_value(json_object_get(value, "content"));
    }
    json_object_foreach(vocab_of(root), text, value) {
        if (lm_tokenizer_json_id(value) == id) return text;
    }
    return json_string_value(json_array_get(json_array_get(vocab_of(root), (size_t)id), 0));
}

static json_t *last_item(const json_t *array) {
    return json_array_size(array) ? json_array_get(array, json_array_size(array) - 1) : NULL;
}

static const char *appended_by(const json_t *processor) {
    json_t *separator = json_object_get(processor, "sep"); /* BertProcessing and RobertaProcessing have it. */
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

json_t *lm_tokenizer_json_added_by_text(const json_t *root) {
    json_t *tokens = json_object(), *token;
    size_t index;
    json_array_foreach(json_object_get(root, "added_tokens"), index, token) {
        char *key = key_of(json_object_get(token, "content"));
        json_object_set(tokens, key, token);
        free(key);
    }
    return tokens;
}

json_t *lm_tokenizer_json_step(json_t *section, const char *member, const char *type) {
    json_t *pending = json_array(), *step, *found = NULL;
    size_t index;
    json_array_append(pending, section);
    json_array_foreach(pending, index, step) {
        if (!found && is_text(json_object_get(step, "type"), type)) found = step;
        json_array_extend(pending, json_object_get(step, member));
    }
    json_decref(pending);
    return found;
}

/* This gives whether anything came after the last text. */
static bool cut_template(json_t *items) {
    size_t before = json_array_size(items);
    while (json_object_get(last_item(items), "SpecialToken"))
        json_array_remove(items, json_array_size(items) - 1);
    return json_array_size(items) < before;
}

/* BertProcessing and RobertaProcessing have `cls` as [text, id], and always append `sep`. */
static void make_template_of_cls(json_t *step) {
    json_t *cls = json_object_get(step, "cls"), *text = json_array_get(cls, 0), *id = json_array_get(cls, 1);
    json_t *single = json_pack("[{s{ss si}} {s{ss si}}]", "SpecialToken", "id", "cls", "type_id", 0, "Sequence", "id",
                               "A", "type_id", 0);
    json_t *pair = json_copy(single);
    json_array_append_new(pair, json_pack("{s{ss si}}", "Sequence", "id", "B", "type_id", 0));
    json_t *made = json_pack("{ss so so s{s{ss s[O?] s[O?]}}}", "type", "TemplateProcessing", "single", single, "pair",
                             pair, "special_tokens", "cls", "id", "cls", "ids", id, "tokens", text);
    json_object_clear(step);
    json_object_update_new(step, made);
}

json_t *lm_post_processor_without_suffix(const json_t *processor) {
    json_t *copy = json_deep_copy(processor);
    json_t *with_sep = lm_tokenizer_json_step(copy, "processors", "RobertaProcessing");
    if (!with_sep) with_sep = lm_tokenizer_json_step(copy, "processors", "BertProcessing");
    if (with_sep) {
        make_template_of_cls(with_sep);
        return copy;
    }
    json_t *step = lm_tokenizer_json_step(copy, "processors", "TemplateProcessing");
    cut_template(json_object_get(step, "pair"));
    if (cut_template(json_object_get(step, "single"))) return copy;
    json_decref(copy);
    return NULL;
}

/* This gives the offset of the comma or bracket that follows the value at `at`. */
static int64_t value_end(const char *text, int64_t bytes, int64_t at) {
    for (int depth = 0; at < bytes && (depth > 0 || !strchr(",}]", text[at]));) {
        depth += (text[at] == '{' || text[at] == '[') - (text[at] == '}' || text[at] == ']');
        at = text[at] == '"' ? string_end(text, bytes, at) : at + 1;
    }
    return at;
}

char *lm_tokenizer_json_replace(const char *text, const char *key, const json_t *value) {
    json_t *copy = json_pack("[o]", json_deep_copy(value));
    lm_json_restore_integers(copy);
    char *spelt = lm_json_text(json_array_get(copy, 0), 0), *quoted = lm_format("\"%s\"", key);
    json_decref(copy);
    int64_t bytes = (int64_t)strlen(text), first = -1, last = -1, at = strchr(text, '{') - text;
    while (at < bytes && text[at] != '}') {
        int64_t name = at + 1 + (int64_t)strspn(text + at + 1, " \t\r\n");
        at = value_end(text, bytes, name);
        if (strncmp(text + name, quoted, strlen(quoted)) != 0) continue;
        first = name;
        last = at;
    }
    char *result = first < 0 ? lm_format("%.*s, %s: %s%s", (int)at, text, quoted, spelt, text + at)
                             : lm_format("%.*s%s: %s%s", (int)first, text, quoted, spelt, text + last);
    free(quoted);
    free(spelt);
    return result;
}

/* This gives the integer that is to replace a value, or else queues the value. */
static json_t *integer_for(json_t *value, json_t *pending) {
    int64_t whole;
    if (lm_json_whole_number(value, &whole)) return json_integer(whole);
    json_array_append(pending, value);
    return NULL;
}

void lm_json_restore_integers(json_t *container) {
    json_t *pending = json_pack("[O]", container), *parent, *child, *integer;
    size_t visited, index;
    const char *key;
    json_array_foreach(pending, visited, parent) {
        json_array_foreach(parent, index, child) {
            if ((integer = integer_for(child, pending))) json_array_set_new(parent, index, integer);
        }
        json_object_foreach(parent, key, child) {
            if ((integer = integer_for(child, pending))) json_object_set_new(parent, key, integer);
        }
    }
    json_decref(pending);
}
