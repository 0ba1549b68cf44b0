#include "evaluate/choices/labels.h"

#include <ctype.h>
#include <stdlib.h>

#include "common/base/json.h"
#include "evaluate/choices/wording.h"

enum { NONE = -1, QUOTED_BYTES = 40 };

static const char *const KEYS[] = {"label", "gold", "answerKey", "answer", NULL};

json_t *lm_first_member(const char **key, json_t *record, const char *const *keys) {
    for (; *keys; keys++) {
        json_t *value = json_object_get(record, *keys);
        *key = *keys;
        if (value && !json_is_null(value)) return value;
    }
    return NULL;
}

static lm_span stripped(json_t *string) {
    return lm_without_outer_space(
        (lm_span){(const uint8_t *)json_string_value(string), (int64_t)json_string_length(string)});
}

static bool reads_as(json_t *value, lm_span text) {
    return json_is_string(value) && lm_spans_equal(stripped(value), text);
}

static int64_t index_of(json_t *array, json_t *label) {
    for (size_t i = 0; i < json_array_size(array); i++) {
        json_t *item = json_array_get(array, i);
        if (json_equal(item, label) || (json_is_string(label) && reads_as(item, stripped(label)))) return (int64_t)i;
    }
    return NONE;
}

/* The choice whose label is this number in quotes. */
static int64_t index_of_quoted(json_t *names, json_t *number) {
    json_t *quoted = json_sprintf("%.17g", json_number_value(number));
    int64_t index = index_of(names, quoted);
    json_decref(quoted);
    return index;
}

static int64_t number_or_letter(lm_span text) {
    if (text.bytes == 1 && text.data[0] < 0x80 && isalpha(text.data[0])) return toupper(text.data[0]) - 'A';
    char *end;
    int64_t number = strtoll((const char *)text.data, &end, 10);
    return end == (const char *)text.data + text.bytes ? number : NONE;
}

static lm_status refuse_label(const char *key, json_t *value, const char *cause, lm_error *err) {
    char *text = lm_json_text(value, JSON_ENCODE_ANY | JSON_ENSURE_ASCII);
    lm_error_set(err, "\"%s\" is %.*s, %s", key, QUOTED_BYTES, text, cause);
    free(text);
    return LM_BAD_INPUT;
}

bool lm_has_answer(json_t *record) {
    const char *key;
    json_t *value = lm_first_member(&key, record, KEYS);
    return value && !reads_as(value, lm_span_of("")) && !(json_is_number(value) && json_number_value(value) == -1);
}

lm_status lm_find_label(int *label, json_t *record, json_t *texts, json_t *names, lm_error *err) {
    const char *key;
    json_t *value = lm_first_member(&key, record, KEYS);
    int64_t count = (int64_t)json_array_size(texts), index = NONE;
    if (!lm_has_answer(record))
        return lm_refuse(err, "the question has no answer in \"label\", \"gold\", \"answerKey\" or \"answer\"; if the "
                              "answers come apart, put them beside NAME.jsonl as NAME-labels.lst, one a line, and if "
                              "this is a test split, use the validation split");
    if (names) index = index_of(names, value);
    if (index == NONE && json_is_number(value)) {
        int64_t named = index_of_quoted(names, value);
        bool is_index = lm_json_whole_number(value, &index) && index >= 0 && index < count;
        if (named != NONE && is_index && named != index)
            return refuse_label(key, value,
                                "which is the index of one choice and the label of another; give the right choice's "
                                "label, in quotes",
                                err);
        if (!is_index) index = named;
    }
    if (!names && json_is_string(value)) {
        int64_t quoted = index_of(texts, value);
        index = number_or_letter(stripped(value));
        if (index < 0 || index >= count) index = quoted;
        if (quoted != NONE && !reads_as(json_array_get(texts, (size_t)index), stripped(value)))
            return refuse_label(
                key, value,
                "which is the index of one choice and the text of another; write it as a number from 0, "
                "without quotes",
                err);
    }
    *label = (int)index;
    if (index >= 0 && index < count) return LM_OK;
    return refuse_label(key, value,
                        names
                            ? "which is not among the labels of the choices; give one of those"
                            : "which names no choice; count the choices from 0 or from A, or give the right one's text",
                        err);
}
