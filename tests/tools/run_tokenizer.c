/* run_tokenizer TOKENIZER parse|keep|decode|skip: answers a JSON list on stdin with one on stdout.
 * parse and keep turn texts into lists of ids, with the spellings of special tokens parsed or kept as text; decode and
 * skip turn lists of ids into texts, with or without special tokens. An item that fails gives {"error": message}. */
#include <stdlib.h>

#include "common/text/settings.h"
#include "common/text/tokenizer.h"

static json_t *encode(lm_encoder *encoder, const json_t *text, lm_error *err) {
    lm_ids ids = {0};
    json_t *list = lm_encode(&ids, encoder, lm_json_span(text), err) ? NULL : json_array();
    for (int64_t i = 0; i < ids.count; i++)
        json_array_append_new(list, json_integer(ids.data[i]));
    free(ids.data);
    return list;
}

static json_t *decode(const lm_tokenizer *tokenizer, const json_t *list, bool skips_specials, lm_error *err) {
    lm_ids ids = {0};
    lm_text text = {0};
    for (size_t i = 0; i < json_array_size(list); i++)
        lm_ids_push(&ids, (int32_t)json_integer_value(json_array_get(list, i)));
    lm_status status = lm_decode(&text, tokenizer, ids.data, ids.count, skips_specials, err);
    json_t *result = status ? NULL : json_stringn((const char *)text.data, (size_t)text.bytes);
    free(ids.data);
    free(text.data);
    return result;
}

int main(int argc, char **argv) {
    lm_error err;
    if (argc != 3) return lm_report(lm_refuse(&err, "usage: run_tokenizer TOKENIZER parse|keep|decode|skip"), &err);
    lm_tokenizer_files files;
    lm_tokenizer *tokenizer;
    lm_status status = lm_tokenizer_open(&tokenizer, &files, argv[1], NULL, &err);
    if (status) return lm_report(status, &err);
    lm_encoder *encoder = lm_encoder_new(tokenizer, strcmp(argv[2], "keep") ? LM_SPECIALS_PARSED : LM_SPECIALS_AS_TEXT);
    json_t *items = json_loadf(stdin, JSON_ALLOW_NUL, NULL), *answers = json_array(), *item;
    size_t index;
    json_array_foreach(items, index, item) {
        json_t *answer = json_is_string(item) ? encode(encoder, item, &err)
                                              : decode(tokenizer, item, strcmp(argv[2], "skip") == 0, &err);
        json_array_append_new(answers, answer ? answer : json_pack("{ss}", "error", err.message));
    }
    json_dumpf(answers, stdout, JSON_COMPACT | JSON_ENSURE_ASCII);
    json_decref(answers);
    json_decref(items);
    lm_encoder_free(encoder);
    lm_tokenizer_free(tokenizer);
    lm_tokenizer_files_free(&files);
    return 0;
}
