#include "common/text/patterns/set_syntax.h"

#include <ctype.h>
#include <stdlib.h>

#include "common/text/unicode/properties.h"
#include "common/text/unicode/utf8.h"

enum { NO_POINT = -1 };

static int32_t read_character(lm_span *rest) {
    int32_t point = lm_utf8_decode(rest->data);
    lm_skip(rest, lm_utf8_length(rest->data[0]));
    return point;
}

static int32_t read_hexadecimal(lm_span *rest, int fewest, int most) {
    int32_t value = 0;
    int digits = 0;
    for (; digits < most && rest->bytes > 0 && isxdigit(rest->data[0]); digits++) {
        int digit = tolower(read_character(rest));
        value = value * 16 + (digit <= '9' ? digit - '0' : digit - 'a' + 10);
    }
    return digits >= fewest && value < LM_CODE_POINTS ? value : NO_POINT;
}

/* The character that a backslash, `letter` and what follows stand for, or NO_POINT. */
static int32_t read_escaped_point(lm_span *rest, int32_t letter) {
    static const char letters[] = "tnrfvae", controls[] = "\t\n\r\f\v\a\x1b";
    if (letter >= 0x80 || !isalnum(letter)) return letter;
    if (strchr(letters, letter)) return controls[strchr(letters, letter) - letters];
    if (letter == 'u') return read_hexadecimal(rest, 4, 4);
    if (letter != 'x') return NO_POINT;
    bool braced = lm_accept(rest, "{");
    int32_t point = read_hexadecimal(rest, 1, braced ? 7 : 2);
    return (braced ? lm_accept(rest, "}") : point < 0x80) ? point : NO_POINT; /* \x80 is a byte, not a character */
}

static lm_status read_property(lm_character_set *set, lm_span *rest, lm_error *err) {
    const uint8_t *close = lm_accept(rest, "{") ? memchr(rest->data, '}', (size_t)rest->bytes) : NULL;
    if (!close) return lm_refuse(err, "\\p without braces");
    bool negated = lm_accept(rest, "^");
    lm_span name = {rest->data, close - rest->data};
    lm_skip(rest, name.bytes + 1);
    if (!lm_set_add_property(set, name)) return lm_refuse(err, "\\p{%.*s}", (int)name.bytes, name.data);
    if (negated) lm_set_invert(set);
    return LM_OK;
}

/* Oniguruma's \w lacks the two joiners; and outside a class it has Latin-1's superscripts and fractions. */
static void add_word_characters(lm_character_set *set, bool in_class) {
    lm_set_add_property(set, lm_span_of("_word"));
    lm_set_invert(set);
    lm_set_add(set, 0x200c, 0x200d);
    lm_set_invert(set);
    if (in_class) return;
    lm_set_add(set, 0xb2, 0xb3);
    lm_set_add(set, 0xb9, 0xb9);
    lm_set_add(set, 0xbc, 0xbe);
}

/* Reads one character into *point, or else an escape such as \s into the empty `set`. */
static lm_status read_item(int32_t *point, lm_character_set *set, lm_span *rest, bool in_class, lm_error *err) {
    *point = read_character(rest);
    if (*point != '\\') return LM_OK;
    if (rest->bytes == 0) return lm_refuse(err, "a final backslash");
    int32_t letter = read_character(rest);
    *point = NO_POINT;
    switch (lm_lower_case(letter)) {
    case 's': lm_set_add_whitespace(set); break;
    case 'd': lm_set_add_property(set, lm_span_of("Nd")); break;
    case 'w': add_word_characters(set, in_class); break;
    case 'p': LM_TRY(read_property(set, rest, err)); break;
    default:
        *point = read_escaped_point(rest, letter);
        return *point == NO_POINT ? lm_refuse(err, "the escape \\%c", letter) : LM_OK;
    }
    if (isupper(letter)) lm_set_invert(set);
    return LM_OK;
}

/* Only for ASCII letters, which the long s and the Kelvin sign fold to as well. */
static lm_status add_other_cases(lm_character_set *set, lm_error *err) {
    const uint16_t *properties = lm_character_properties();
    for (int64_t i = 0; i < set->count; i++)
        for (int32_t point = set->ranges[i].first; point < set->ranges[i].end; point++)
            if (point >= 0x80 && (properties[point] & LM_IS_WORD)) return lm_refuse(err, "(?i) beyond ASCII");
    for (int32_t lower = 'a', upper = 'A'; lower <= 'z'; lower++, upper++) {
        if (!lm_set_has(set, lower) && !lm_set_has(set, upper)) continue;
        lm_set_add(set, lower, lower);
        lm_set_add(set, upper, upper);
        if (lower == 's') lm_set_add(set, 0x17f, 0x17f);
        if (lower == 'k') lm_set_add(set, 0x212a, 0x212a);
    }
    return LM_OK;
}

/* A class whose ']' is still to come: [^before&&members */
typedef struct {
    lm_character_set before, members;
    bool negated, is_empty;
} open_class;

static void begin_class(open_class *inner, lm_span *rest) {
    *inner = (open_class){.negated = lm_accept(rest, "^"), .is_empty = true};
    lm_set_invert(&inner->before);
}

/* A character, a range or an escape. */
static lm_status read_member(lm_character_set *members, lm_span *rest, lm_error *err) {
    lm_character_set escaped = {0};
    int32_t first, last;
    lm_status status = read_item(&first, &escaped, rest, true, err);
    last = first;
    if (!status && first != NO_POINT && rest->bytes > 1 && rest->data[1] != ']' && lm_accept(rest, "-")) {
        bool is_plain = rest->data[0] != '[' && !lm_span_starts_with(*rest, lm_span_of("&&"));
        status = read_item(&last, &escaped, rest, true, err);
        if (!status && (last < first || !is_plain)) status = lm_refuse(err, "a range without a proper end");
    }
    if (!status && first != NO_POINT) lm_set_add(&escaped, first, last);
    lm_set_unite(members, &escaped);
    return status;
}

/* The outermost class is left in classes[0].before. The caller frees all sets. */
static lm_status read_classes(open_class *classes, lm_span *rest, bool ignores_case, lm_error *err) {
    open_class *inner = classes;
    begin_class(inner, rest);
    while (rest->bytes > 0) {
        bool is_first = inner->is_empty;
        inner->is_empty = false;
        if (!is_first && lm_accept(rest, "]")) {
            lm_set_intersect(&inner->before, &inner->members);
            if (inner == classes && ignores_case) LM_TRY(add_other_cases(&inner->before, err));
            if (inner->negated) lm_set_invert(&inner->before);
            if (inner == classes) return LM_OK;
            lm_set_unite(&inner[-1].members, &inner->before);
            inner--;
        } else if (lm_accept(rest, "&&")) {
            lm_set_intersect(&inner->before, &inner->members);
        } else if (lm_accept(rest, "[")) {
            if (lm_accept(rest, ":")) return lm_refuse(err, "a POSIX class such as [:alpha:]");
            if (++inner == classes + LM_MAX_PATTERN_DEPTH)
                return lm_refuse(err, "nesting deeper than %d", LM_MAX_PATTERN_DEPTH);
            begin_class(inner, rest);
        } else {
            LM_TRY(read_member(&inner->members, rest, err));
        }
    }
    return lm_refuse(err, "a '[' without its ']'");
}

lm_status lm_read_set(lm_character_set *set, lm_span *rest, bool ignores_case, lm_error *err) {
    if (lm_accept(rest, ".")) {
        lm_set_add(set, '\n', '\n');
        lm_set_invert(set);
        return LM_OK;
    }
    if (lm_accept(rest, "[")) {
        open_class classes[LM_MAX_PATTERN_DEPTH] = {0};
        lm_status status = read_classes(classes, rest, ignores_case, err);
        lm_set_unite(set, &classes[0].before);
        for (int i = 0; i < LM_MAX_PATTERN_DEPTH; i++) {
            free(classes[i].before.ranges);
            free(classes[i].members.ranges);
        }
        return status;
    }
    int32_t point;
    LM_TRY(read_item(&point, set, rest, false, err));
    if (point != NO_POINT) lm_set_add(set, point, point);
    if (ignores_case) LM_TRY(add_other_cases(set, err));
    lm_set_tidy(set);
    return LM_OK;
}
