/* This file has Split, and the pre-tokenizers that are a Split with a fixed pattern. */
#include <stdlib.h>

#include "common/text/pre_tokenizers/words.h"
#include "common/text/word_patterns.h"

enum { ISOLATED, REMOVED, MERGED_WITH_PREVIOUS, MERGED_WITH_NEXT, CONTIGUOUS };
static const char *const BEHAVIORS[] = {"Isolated",       "Removed",    "MergedWithPrevious",
                                        "MergedWithNext", "Contiguous", NULL};

typedef struct {
    lm_pattern *pattern; /* If it is NULL, `words` applies. */
    lm_word_pattern words;
    int behavior; /* It tells what becomes of a delimiter. */
    bool inverts; /* The delimiters are what lies between the matches. */
} splitter;

/* This is the piece that later parts of the text may still join. */
typedef struct {
    int64_t start, end;
    bool ends_in_delimiter;
} open_piece;

static bool joins(int behavior, bool after_delimiter, bool is_delimiter) {
    if (behavior == CONTIGUOUS) return after_delimiter == is_delimiter;
    if (behavior == MERGED_WITH_PREVIOUS) return !after_delimiter && is_delimiter;
    return behavior == MERGED_WITH_NEXT && after_delimiter && !is_delimiter;
}

static void add_part(open_piece *piece, lm_piece_sink *sink, const splitter *self, lm_span text, int64_t end,
                     bool is_match) {
    bool is_delimiter = is_match != self->inverts;
    if (!joins(self->behavior, piece->ends_in_delimiter, is_delimiter)) {
        if (piece->end > piece->start) lm_put_piece(sink, text, piece->start, piece->end);
        piece->start = self->behavior == REMOVED && is_delimiter ? end : piece->end;
    }
    piece->end = end;
    piece->ends_in_delimiter = is_delimiter;
}

static void split_by_matcher(lm_piece_sink *sink, const splitter *self, lm_span text) {
    open_piece piece = {0};
    lm_search *search = &sink->search;
    for (lm_search_begin(search, self->pattern, text); lm_search_next(search);) {
        if (search->start > piece.end) add_part(&piece, sink, self, text, search->start, false);
        add_part(&piece, sink, self, text, search->end, true);
    }
    if (text.bytes > piece.end) add_part(&piece, sink, self, text, text.bytes, false);
    if (piece.end > piece.start) lm_put_piece(sink, text, piece.start, piece.end);
}

static void split(lm_piece_sink *sink, const void *state, lm_span text, bool opens_document) {
    (void)opens_document;
    const splitter *self = state;
    if (self->pattern)
        split_by_matcher(sink, self, text);
    else
        lm_put_words(sink, text, self->words);
}

static lm_status load_split(void **state, json_t *json, lm_error *err) {
    static const char *const written_out[LM_WORD_PATTERNS] = {LM_GPT2_PATTERN, LM_LLAMA3_PATTERN("{1,3}"),
                                                              LM_LLAMA3_PATTERN("")};
    splitter *self = *state = lm_alloc(1, sizeof *self);
    self->inverts = lm_json_is_on(json, "invert");
    LM_TRY(lm_read_choice_setting(&self->behavior, json, "behavior", BEHAVIORS, err));
    bool pieces_are_matches = self->behavior == ISOLATED || (self->behavior == REMOVED && self->inverts);
    lm_span regex = lm_json_span(json_object_get(json_object_get(json, "pattern"), "Regex"));
    for (; pieces_are_matches && self->words < LM_WORD_PATTERNS; self->words++)
        if (lm_spans_equal(regex, lm_span_of(written_out[self->words]))) return LM_OK;
    return lm_read_pattern_setting(&self->pattern, json, err);
}

static lm_status load_fixed(void **state, lm_span pattern, bool is_regex, splitter settings, lm_error *err) {
    splitter *self = *state = lm_alloc(1, sizeof *self);
    *self = settings;
    return lm_pattern_compile(&self->pattern, pattern, is_regex, err);
}

static lm_status load_digits(void **state, json_t *json, lm_error *err) {
    int behavior = lm_json_is_on(json, "individual_digits") ? ISOLATED : CONTIGUOUS;
    return load_fixed(state, lm_span_of("\\p{_digit}"), true, (splitter){.behavior = behavior}, err);
}

static lm_status load_punctuation(void **state, json_t *json, lm_error *err) {
    splitter settings = {0};
    LM_TRY(lm_read_choice_setting(&settings.behavior, json, "behavior", BEHAVIORS, err));
    return load_fixed(state, lm_span_of("\\p{_punctuation}"), true, settings, err);
}

static lm_status load_whitespace(void **state, json_t *json, lm_error *err) {
    (void)json;
    splitter settings = {.behavior = REMOVED, .inverts = true};
    return load_fixed(state, lm_span_of("\\p{_word}+|[^\\p{_word}\\s]+"), true, settings, err);
}

static lm_status load_delimiter(void **state, json_t *json, lm_error *err) {
    lm_setting delimiter;
    LM_TRY(lm_read_character_setting(&delimiter, json, "delimiter", err));
    return load_fixed(state, lm_setting_span(&delimiter), false, (splitter){.behavior = REMOVED}, err);
}

static void release(void *state) {
    lm_pattern_free(((splitter *)state)->pattern);
    free(state);
}

const lm_pre_tokenizer_kind lm_split = {{"Split", load_split, release}, split};
const lm_pre_tokenizer_kind lm_digits = {{"Digits", load_digits, release}, split};
const lm_pre_tokenizer_kind lm_punctuation = {{"Punctuation", load_punctuation, release}, split};
const lm_pre_tokenizer_kind lm_whitespace = {{"Whitespace", load_whitespace, release}, split};
const lm_pre_tokenizer_kind lm_delimiter_split = {{"CharDelimiterSplit", load_delimiter, release}, split};
