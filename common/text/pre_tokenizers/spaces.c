/* WhitespaceSplit and Metaspace. */
#include <stdlib.h>

#include "common/text/components.h"
#include "common/text/utf8.h"

/* The first byte from `at` on that is a space, a control or not ASCII. It may lie past the end. */
static int64_t skip_visible_ascii(lm_span text, int64_t at) {
    for (; at < text.bytes; at += 8) {
        uint64_t marks = lm_mark_below_or_non_ascii(lm_load8(text.data + at), ' ' + 1);
        if (marks) return at + lm_first_marked(marks);
    }
    return at;
}

static void split_at_whitespace(lm_piece_sink *sink, const void *state, lm_span text, bool opens_document) {
    (void)state, (void)opens_document;
    int64_t start = 0;
    for (int64_t at = skip_visible_ascii(text, 0); at < text.bytes;) {
        bool space = text.data[at] == ' ';
        int64_t next = at + (space ? 1 : lm_utf8_length(text.data[at]));
        if (space || lm_is_whitespace(lm_utf8_decode(text.data + at))) {
            if (at > start) lm_put_piece(sink, text, start, at);
            start = next;
        }
        at = skip_visible_ascii(text, next);
    }
    if (start < text.bytes) lm_put_piece(sink, text, start, text.bytes);
}

const lm_pre_tokenizer_kind lm_whitespace_split = {{"WhitespaceSplit"}, split_at_whitespace};

static lm_status load_metaspace(void **state, json_t *json, lm_error *err) {
    *state = lm_alloc(1, sizeof(lm_metaspace_settings));
    return lm_read_metaspace(*state, json, err);
}

static void split_metaspace(lm_piece_sink *sink, const void *state, lm_span text, bool opens_document) {
    const lm_metaspace_settings *self = state;
    lm_span mark = lm_setting_span(&self->mark);
    bool prepends = self->scheme == LM_PREPEND_ALWAYS || (self->scheme == LM_PREPEND_FIRST && opens_document);
    sink->altered.bytes = 0;
    if (prepends && text.data[0] != ' ' && !lm_span_starts_with(text, mark)) lm_text_append_span(&sink->altered, mark);
    lm_replace_byte(&sink->altered, ' ', text, mark);
    text = lm_text_span(&sink->altered);
    int64_t start = 0;
    for (int64_t at = 1; self->splits && at < text.bytes; at++) {
        if (text.data[at] != mark.data[0] || !lm_span_starts_with(lm_span_part(text, at, text.bytes), mark)) continue;
        lm_put_piece(sink, text, start, at);
        start = at;
    }
    lm_put_piece(sink, text, start, text.bytes);
}

const lm_pre_tokenizer_kind lm_metaspace = {{"Metaspace", load_metaspace, free}, split_metaspace};
