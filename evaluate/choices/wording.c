#include "evaluate/choices/wording.h"

#include <utf8proc.h>

#include "common/text/unicode/properties.h"
#include "common/text/unicode/utf8.h"

/* Python counts the four separator controls too. */
static bool is_space_at(const uint8_t *at) {
    return lm_is_whitespace(lm_utf8_decode(at)) || (*at >= 0x1c && *at <= 0x1f);
}

lm_span lm_without_end_space(lm_span text) {
    while (text.bytes > 0 && is_space_at(text.data + lm_utf8_previous(text, text.bytes)))
        text.bytes = lm_utf8_previous(text, text.bytes);
    return text;
}

lm_span lm_without_outer_space(lm_span text) {
    while (text.bytes > 0 && is_space_at(text.data))
        text = lm_span_part(text, lm_utf8_length(text.data[0]), text.bytes);
    return lm_without_end_space(text);
}

void lm_append_capitalized(lm_text *out, lm_span text) {
    for (int64_t at = 0; at < text.bytes; at += lm_utf8_length(text.data[at])) {
        int32_t point = lm_utf8_decode(text.data + at);
        lm_text_append_point(out, at == 0 ? utf8proc_totitle(point) : lm_lower_case(point));
    }
}

/* The text is edited in place, so `to` may be no longer than `from`. */
static void replace_all(lm_text *text, const char *from, const char *to) {
    lm_span whole = lm_text_span(text), old = lm_span_of(from);
    text->bytes = 0;
    for (int64_t at = 0; at < whole.bytes;) {
        bool matches = lm_span_starts_with(lm_span_part(whole, at, whole.bytes), old);
        lm_span kept = matches ? lm_span_of(to) : lm_span_part(whole, at, at + 1);
        memmove(text->data + text->bytes, kept.data, (size_t)kept.bytes);
        text->bytes += kept.bytes;
        at += matches ? old.bytes : 1;
    }
}

/* This removes all from a '[' to the first ']' on its line. */
static void remove_brackets(lm_text *text) {
    int64_t kept = 0, opening = -1;
    for (int64_t at = 0; at < text->bytes; at++) {
        uint8_t byte = text->data[at];
        if (byte == '[' && opening < 0) opening = kept;
        text->data[kept++] = byte;
        if (byte == ']' && opening >= 0) kept = opening;
        if (byte == ']' || byte == '\n') opening = -1;
    }
    text->bytes = kept;
}

void lm_remove_wikihow_marks(lm_text *text) {
    lm_span stripped = lm_without_outer_space(lm_text_span(text));
    memmove(text->data, stripped.data, (size_t)stripped.bytes);
    text->bytes = stripped.bytes;
    replace_all(text, " [title]", ". ");
    remove_brackets(text);
    replace_all(text, "  ", " ");
}

int64_t lm_count_characters(lm_span text) {
    int64_t count = 0;
    for (int64_t at = 0; at < text.bytes; at++)
        count += !lm_utf8_continues(text.data[at]);
    return count;
}
