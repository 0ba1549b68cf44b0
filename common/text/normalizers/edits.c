/* The normalizers Prepend, Strip and Replace edit the text. */
#include <stdlib.h>

#include "common/text/components.h"
#include "common/text/unicode/utf8.h"

static lm_status load_prepend(void **state, json_t *json, lm_error *err) {
    *state = lm_alloc(1, sizeof(lm_setting));
    return lm_read_text_setting(*state, json, "prepend", err);
}

static bool apply_prepend(lm_text *out, lm_search *search, const void *state, lm_span text) {
    (void)search;
    lm_text_append_span(out, lm_setting_span(state));
    lm_text_append_span(out, text);
    return true;
}

const lm_normalizer_kind lm_prepend = {{"Prepend", load_prepend, free}, apply_prepend};

typedef struct {
    bool left, right;
} strip;

static lm_status load_strip(void **state, json_t *json, lm_error *err) {
    (void)err;
    strip *self = *state = lm_alloc(1, sizeof *self);
    *self = (strip){lm_json_is_on(json, "strip_left"), lm_json_is_on(json, "strip_right")};
    return LM_OK;
}

static bool apply_strip(lm_text *out, lm_search *search, const void *state, lm_span text) {
    (void)search;
    const strip *self = state;
    if (self->right) text.bytes = lm_whitespace_start(text, text.bytes);
    int64_t start = self->left ? lm_whitespace_end(text, 0) : 0;
    lm_text_append(out, text.data + start, text.bytes - start);
    return start == 0;
}

const lm_normalizer_kind lm_strip = {{"Strip", load_strip, free}, apply_strip};

typedef struct {
    lm_pattern *pattern;
    lm_setting content;
    bool marks_spaces; /* This is the usual case, which needs no matcher. */
} replace;

static lm_status load_replace(void **state, json_t *json, lm_error *err) {
    replace *self = *state = lm_alloc(1, sizeof *self);
    LM_TRY(lm_read_text_setting(&self->content, json, "content", err));
    lm_span literal = lm_json_span(json_object_get(json_object_get(json, "pattern"), "String"));
    self->marks_spaces =
        lm_spans_equal(literal, lm_span_of(" ")) && self->content.bytes == lm_utf8_length(self->content.data[0]);
    return lm_read_pattern_setting(&self->pattern, json, err);
}

static void release_replace(void *state) {
    lm_pattern_free(((replace *)state)->pattern);
    free(state);
}

static bool apply_replace(lm_text *out, lm_search *search, const void *state, lm_span text) {
    const replace *self = state;
    lm_span content = lm_setting_span(&self->content);
    if (self->marks_spaces) {
        lm_replace_byte(out, ' ', text, content);
        return true;
    }
    /* The library has the content stem from the last character of its match. */
    lm_search_begin(search, self->pattern, text);
    bool moves_opening = lm_search_next(search) && search->start == 0 &&
                         search->end > (content.bytes > 0 ? lm_utf8_length(text.data[0]) : 0);
    lm_pattern_replace(out, search, self->pattern, text, content);
    return !moves_opening;
}

const lm_normalizer_kind lm_replace = {{"Replace", load_replace, release_replace}, apply_replace};
