#include "common/text/word_patterns.h"

#include "common/text/unicode/properties.h"
#include "common/text/unicode/utf8.h"

typedef enum { LETTER, NUMBER, SPACE, OTHER, END } kind;

static kind wide_kind(const uint8_t *at) {
    int32_t point = lm_utf8_decode(at);
    unsigned properties = lm_character_properties()[point];
    if (lm_category_in(properties, LM_FIRST_LETTER, LM_FIRST_MARK)) return LETTER;
    if (lm_category_in(properties, LM_FIRST_NUMBER, LM_FIRST_PUNCTUATION)) return NUMBER;
    return lm_is_whitespace(point) ? SPACE : OTHER;
}

static inline kind kind_at(lm_span text, int64_t at) {
    if (at >= text.bytes) return END;
    uint8_t byte = text.data[at];
    if (byte >= 0x80) return wide_kind(text.data + at);
    if ((uint8_t)((byte | 0x20) - 'a') < 26) return LETTER;
    if ((uint8_t)(byte - '0') < 10) return NUMBER;
    return lm_is_whitespace(byte) ? SPACE : OTHER;
}

static inline int64_t after(lm_span text, int64_t at) {
    return at + lm_utf8_length(text.data[at]);
}

static inline int64_t run_end(lm_span text, int64_t at, kind wanted) {
    while (kind_at(text, at) == wanted)
        at = after(text, at);
    return at;
}

/* This returns the end of 's|'t|'re|'ve|'m|'ll|'d, or `start` if none is there. Without regard to case, U+017F is an
 * s. */
static int64_t contraction_end(lm_span text, int64_t start, bool ignores_case) {
    if (text.data[start] != '\'') return start;
    int fold = ignores_case ? 0x20 : 0;
    int first = start + 1 < text.bytes ? text.data[start + 1] : 0;
    int second = start + 2 < text.bytes ? text.data[start + 2] : 0;
    if (ignores_case && first == 0xc5 && second == 0xbf) return start + 3;
    switch (first | fold) {
    case 's':
    case 't':
    case 'm':
    case 'd': return start + 2;
    case 'r':
    case 'v': return (second | fold) == 'e' ? start + 3 : start;
    case 'l': return (second | fold) == 'l' ? start + 3 : start;
    default: return start;
    }
}

/* This matches \s+(?!\S)|\s+ on the whitespace [start, end): its last character is left for the next word. */
static int64_t spaces_end(lm_span text, int64_t start, int64_t end) {
    int64_t last = lm_utf8_previous(text, end);
    return end < text.bytes && last > start ? last : end;
}

int64_t lm_gpt2_word_end(lm_span text, int64_t start) {
    int64_t end = contraction_end(text, start, false);
    if (end > start) return end;
    int64_t body = start + (text.data[start] == ' ');
    kind first = kind_at(text, body);
    if (first != SPACE && first != END) return run_end(text, body, first);
    return spaces_end(text, start, run_end(text, start, SPACE));
}

static bool is_line_break(uint8_t byte) {
    return byte == '\r' || byte == '\n';
}

int64_t lm_llama3_word_end(lm_span text, int64_t start, int most_digits) {
    int64_t end = contraction_end(text, start, true);
    if (end > start) return end;
    kind first = kind_at(text, start);
    if (first == NUMBER) {
        for (int digits = 0; digits < most_digits && kind_at(text, end) == NUMBER; digits++)
            end = after(text, end);
        return end;
    }
    kind second = kind_at(text, after(text, start));
    if (first == LETTER || (second == LETTER && !is_line_break(text.data[start])))
        return run_end(text, after(text, start), LETTER);
    if (first == OTHER || (second == OTHER && text.data[start] == ' ')) {
        end = run_end(text, after(text, start), OTHER);
        while (end < text.bytes && is_line_break(text.data[end]))
            end++;
        return end;
    }
    end = run_end(text, start, SPACE);
    for (int64_t at = end; at > start; at--)
        if (is_line_break(text.data[at - 1])) return at;
    return spaces_end(text, start, end);
}
