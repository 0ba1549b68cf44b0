#include "evaluate/choices/forms.h"

#include <ctype.h>
#include <stdbool.h>
#include <stdlib.h>

#include "common/base/json.h"
#include "evaluate/choices/wording.h"

enum { NONE = -1, QUOTED_BYTES = 40 };

static const char *const LABEL_KEYS[] = {"label", "gold", "answerKey", "answer", NULL};

/* This returns the first of these members that the record has and that is not null, or NULL. `keys` ends with NULL. */
static json_t *first_member(const char **key, json_t *record, const char *const *keys) {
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

/* This finds the choice whose label is this number in quotes. */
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
    json_t *value = first_member(&key, record, LABEL_KEYS);
    return value && !reads_as(value, lm_span_of("")) && !(json_is_number(value) && json_number_value(value) == -1);
}

/* This finds the choice that a record calls right. `texts` is the array of the choices, as strings. `names`, if not
 * NULL, is the array of what the record calls them, and then the label is one of those. Otherwise it is a number from
 * 0, a letter from A, or a choice's text; a string that can be read in two ways is refused. */
static lm_status find_label(int *label, json_t *record, json_t *texts, json_t *names, lm_error *err) {
    const char *key;
    json_t *value = first_member(&key, record, LABEL_KEYS);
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

static const char *const CONTEXT_KEYS[] = {"ctx", "context", "query", "prompt", "question_stem", NULL};
static const char *const QUESTION_KEYS[] = {"question", "goal", NULL};
static const char *const CHOICE_KEYS[] = {"endings", "choices", "options", NULL};

static lm_status read_string(lm_span *text, json_t *value, const char *key, lm_error *err) {
    if (!json_is_string(value))
        return lm_refuse(err, "\"%s\" is %s; give it as a string", key, value ? "not a string" : "missing");
    *text = (lm_span){(const uint8_t *)json_string_value(value), (int64_t)json_string_length(value)};
    return LM_OK;
}

static lm_status read_member(lm_span *text, json_t *record, const char *key, lm_error *err) {
    return read_string(text, json_object_get(record, key), key, err);
}

static void append_words(lm_text *out, const char *words) {
    lm_text_append_span(out, lm_span_of(words));
}

static void set_text(lm_text *out, lm_span text) {
    out->bytes = 0;
    lm_text_append_span(out, text);
}

static lm_status write_hellaswag_context(lm_text *out, json_t *record, lm_error *err) {
    lm_span activity, first, second;
    bool has_halves = json_object_get(record, "ctx_a") && json_object_get(record, "ctx_b");
    LM_TRY(read_member(&activity, record, "activity_label", err));
    LM_TRY(read_member(&first, record, has_halves ? "ctx_a" : "ctx", err));
    lm_text_append_span(out, activity);
    append_words(out, ": ");
    lm_text_append_span(out, first);
    if (has_halves) {
        LM_TRY(read_member(&second, record, "ctx_b", err));
        append_words(out, " ");
        lm_append_capitalized(out, second);
    }
    lm_remove_wikihow_marks(out);
    return LM_OK;
}

/* A passage may come before a question. ARC's own files have the question's text in "stem". */
static lm_status write_context(lm_question_text *question, json_t *record, bool verbatim, lm_error *err) {
    lm_text *out = &question->choices[0].context;
    const char *context_key, *question_key;
    json_t *context = first_member(&context_key, record, CONTEXT_KEYS);
    json_t *asked = first_member(&question_key, record, QUESTION_KEYS);
    lm_span text;
    if (!context && !asked)
        return lm_refuse(
            err, "the record has no \"ctx\", \"context\", \"query\", \"prompt\" or \"question\"; write "
                 "each as {\"ctx\": TEXT, \"endings\": [TEXT, ...], \"label\": 0}, or if the contexts differ as "
                 "{\"sentence\": \"TEXT _ TEXT\", \"option1\": TEXT, \"option2\": TEXT, \"answer\": 1}");
    question->form = asked && !verbatim ? "\"Question: ... Answer:\"" : "the context as it is";
    if (context) {
        LM_TRY(read_string(&text, context, context_key, err));
        lm_text_append_span(out, text);
    }
    if (!asked) return LM_OK;
    LM_TRY(read_string(&text, json_is_object(asked) ? json_object_get(asked, "stem") : asked, question_key, err));
    if (out->bytes > 0) append_words(out, "\n");
    if (!verbatim) append_words(out, "Question: ");
    lm_text_append_span(out, text);
    if (!verbatim) append_words(out, "\nAnswer:");
    return LM_OK;
}

/* Both are new arrays. `names` stays empty unless the record names its choices. */
static void gather_choices(json_t *texts, json_t *names, json_t *record) {
    const char *key, *name;
    json_t *choices = first_member(&key, record, CHOICE_KEYS), *item;
    size_t i;
    if (!choices) choices = json_object_get(json_object_get(record, "question"), "choices");
    if (json_is_array(json_object_get(choices, "text"))) { /* The form is {"text": [...], "label": [...]}. */
        json_array_extend(texts, json_object_get(choices, "text"));
        json_array_extend(names, json_object_get(choices, "label"));
        return;
    }
    json_object_foreach(choices, name, item) { /* The form is {"A": ..., "B": ...}. */
        json_array_append(texts, item);
        json_array_append_new(names, json_string(name));
    }
    json_array_foreach(choices, i, item) { /* The items are strings, or [{"text": ..., "label": ...}, ...]. */
        json_array_append(texts, json_object_get(item, "text") ? json_object_get(item, "text") : item);
        json_array_append(names, json_object_get(item, "label"));
    }
    if (choices) return;
    json_array_append(texts, json_object_get(record, "sol1"));
    json_array_append(texts, json_object_get(record, "sol2"));
}

static lm_status read_choices(lm_question_text *question, json_t *record, json_t *texts, json_t *names, lm_error *err) {
    gather_choices(texts, names, record);
    size_t count = json_array_size(texts);
    if (count == 0)
        return lm_refuse(err, "the record has no choices; list them as strings in \"endings\" or \"choices\", or use "
                              "EleutherAI's harness for a task that is not multiple choice");
    if (count < 2 || count > LM_MAX_CHOICES)
        return lm_refuse(err, "the count of choices is %zu; give from 2 to %d", count, LM_MAX_CHOICES);
    if (json_array_size(names) > 0 && json_array_size(names) != count)
        return lm_refuse(err, "%zu choices have %zu labels; give each its own", count, json_array_size(names));
    question->count = (int)count;
    for (size_t i = 0; i < count; i++) {
        lm_span text;
        if (read_string(&text, json_array_get(texts, i), "", err))
            return lm_refuse(err, "choice %zu (counting from 0) is not a string; put it in quotes", i);
        set_text(&question->choices[i].ending, text);
    }
    return find_label(&question->label, record, texts, json_array_size(names) > 0 ? names : NULL, err);
}

/* The answers of WinoGrande and SIQA count from 1, with or without quotes. */
static lm_status find_label_from_one(int *label, json_t *record, json_t *texts, json_t *names, lm_error *err) {
    static const char *const keys[] = {"label", "answer"};
    for (size_t i = 0; i < json_array_size(texts); i++)
        json_array_append_new(names, json_sprintf("%zu", i + 1));
    for (int i = 0; i < LM_COUNT_OF(keys) && lm_has_answer(record); i++) {
        json_t *answer = json_object_get(record, keys[i]);
        if (json_is_number(answer)) json_object_set_new(record, keys[i], json_sprintf("%g", json_number_value(answer)));
    }
    return find_label(label, record, texts, names, err);
}

static lm_status read_siqa(lm_question_text *question, json_t *record, bool verbatim, json_t *texts, json_t *names,
                           lm_error *err) {
    static const char *const keys[] = {"answerA", "answerB", "answerC"};
    lm_span context, asked, ending;
    LM_TRY(read_member(&context, record, "context", err));
    LM_TRY(read_member(&asked, record, "question", err));
    question->form = verbatim ? "the context as it is" : "\"Q: ... A:\"";
    question->count = LM_COUNT_OF(keys);
    for (int i = 0; i < question->count; i++) {
        lm_choice_text *choice = &question->choices[i];
        LM_TRY(read_member(&ending, record, keys[i], err));
        set_text(&choice->context, lm_span_of(verbatim ? "" : "Q: "));
        lm_text_append_span(&choice->context, context);
        append_words(&choice->context, " ");
        lm_text_append_span(&choice->context, asked);
        append_words(&choice->context, verbatim ? "" : "\nA:");
        set_text(&choice->ending, ending);
        json_array_append(texts, json_object_get(record, keys[i]));
    }
    return find_label_from_one(&question->label, record, texts, names, err);
}

/* WinoGrande's options fill a gap, and what is scored is the rest of the sentence. */
static lm_status read_gap(lm_question_text *question, json_t *record, json_t *texts, json_t *names, lm_error *err) {
    static const char *const keys[] = {"option1", "option2"};
    lm_span sentence, option;
    LM_TRY(read_member(&sentence, record, "sentence", err));
    const uint8_t *gap = memchr(sentence.data, '_', (size_t)sentence.bytes);
    if (!gap) return lm_refuse(err, "\"sentence\" has no gap for the options; mark it with _");
    question->form = "WinoGrande's gap";
    question->count = LM_COUNT_OF(keys);
    for (int i = 0; i < question->count; i++) {
        lm_choice_text *choice = &question->choices[i];
        LM_TRY(read_member(&option, record, keys[i], err));
        set_text(&choice->context, lm_span_part(sentence, 0, gap - sentence.data));
        lm_text_append_span(&choice->context, option);
        set_text(&choice->ending,
                 lm_without_outer_space(lm_span_part(sentence, gap + 1 - sentence.data, sentence.bytes)));
        json_array_append(texts, json_object_get(record, keys[i]));
    }
    return find_label_from_one(&question->label, record, texts, names, err);
}

static lm_status read_question(lm_question_text *question, json_t *record, bool verbatim, json_t *texts, json_t *names,
                               lm_error *err) {
    if (json_object_get(record, "sentence") && json_object_get(record, "option1"))
        return read_gap(question, record, texts, names, err);
    if (json_object_get(record, "answerA")) return read_siqa(question, record, verbatim, texts, names, err);
    bool is_hellaswag = !verbatim && json_object_get(record, "activity_label");
    lm_text *context = &question->choices[0].context;
    context->bytes = 0;
    question->form = "HellaSwag's activity and cleaned context";
    LM_TRY(is_hellaswag ? write_hellaswag_context(context, record, err)
                        : write_context(question, record, verbatim, err));
    LM_TRY(read_choices(question, record, texts, names, err));
    for (int i = 0; i < question->count; i++) {
        if (i > 0) set_text(&question->choices[i].context, lm_text_span(context));
        if (is_hellaswag) lm_remove_wikihow_marks(&question->choices[i].ending);
    }
    return LM_OK;
}

lm_status lm_question_from_json(lm_question_text *question, json_t *record, bool verbatim, lm_error *err) {
    if (!json_is_object(record)) return lm_refuse(err, "the record is not a JSON object; write one question a line");
    json_t *texts = json_array(), *names = json_array();
    lm_status status = read_question(question, record, verbatim, texts, names, err);
    json_decref(texts);
    json_decref(names);
    return status;
}

void lm_question_text_free(lm_question_text *question) {
    for (int i = 0; i < LM_MAX_CHOICES; i++) {
        free(question->choices[i].context.data);
        free(question->choices[i].ending.data);
    }
}
