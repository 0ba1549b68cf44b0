#include "common/text/patterns/syntax.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/text/unicode/properties.h"
#include "common/text/unicode/utf8.h"

enum { MAX_DEPTH = 32 }; /* Groups may nest this deep, and so may classes. */

/* These move `rest`, the unread part of a pattern, past what they read. */
static void skip(lm_span *rest, int64_t bytes) {
    *rest = lm_span_part(*rest, bytes, rest->bytes);
}

static bool consume(lm_span *rest, const char *text) {
    bool found = lm_span_starts_with(*rest, lm_span_of(text));
    if (found) skip(rest, (int64_t)strlen(text));
    return found;
}

enum { NO_POINT = -1 };

static int32_t read_character(lm_span *rest) {
    int32_t point = lm_utf8_decode(rest->data);
    skip(rest, lm_utf8_length(rest->data[0]));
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

/* This returns the character that a backslash, `letter` and what follows stand for, or NO_POINT. */
static int32_t read_escaped_point(lm_span *rest, int32_t letter) {
    static const char letters[] = "tnrfvae", controls[] = "\t\n\r\f\v\a\x1b";
    if (letter >= 0x80 || !isalnum(letter)) return letter;
    if (strchr(letters, letter)) return controls[strchr(letters, letter) - letters];
    if (letter == 'u') return read_hexadecimal(rest, 4, 4);
    if (letter != 'x') return NO_POINT;
    bool braced = consume(rest, "{");
    int32_t point = read_hexadecimal(rest, 1, braced ? 7 : 2);
    return (braced ? consume(rest, "}") : point < 0x80) ? point : NO_POINT; /* \x80 is a byte, not a character. */
}

static lm_status read_property(lm_character_set *set, lm_span *rest, lm_error *err) {
    const uint8_t *close = consume(rest, "{") ? memchr(rest->data, '}', (size_t)rest->bytes) : NULL;
    if (!close) return lm_refuse(err, "\\p without braces");
    bool negated = consume(rest, "^");
    lm_span name = {rest->data, close - rest->data};
    skip(rest, name.bytes + 1);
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

/* This reads one character into *point, or else an escape such as \s into the empty `set`. */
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

/* This handles only ASCII letters, which the long s and the Kelvin sign fold to as well. */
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

/* This is a class whose ']' is still to come: [^before&&members */
typedef struct {
    lm_character_set before, members;
    bool negated, is_empty;
} open_class;

static void begin_class(open_class *inner, lm_span *rest) {
    *inner = (open_class){.negated = consume(rest, "^"), .is_empty = true};
    lm_set_invert(&inner->before);
}

/* This reads a character, a range or an escape. */
static lm_status read_member(lm_character_set *members, lm_span *rest, lm_error *err) {
    lm_character_set escaped = {0};
    int32_t first, last;
    lm_status status = read_item(&first, &escaped, rest, true, err);
    last = first;
    if (!status && first != NO_POINT && rest->bytes > 1 && rest->data[1] != ']' && consume(rest, "-")) {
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
        if (!is_first && consume(rest, "]")) {
            lm_set_intersect(&inner->before, &inner->members);
            if (inner == classes && ignores_case) LM_TRY(add_other_cases(&inner->before, err));
            if (inner->negated) lm_set_invert(&inner->before);
            if (inner == classes) return LM_OK;
            lm_set_unite(&inner[-1].members, &inner->before);
            inner--;
        } else if (consume(rest, "&&")) {
            lm_set_intersect(&inner->before, &inner->members);
        } else if (consume(rest, "[")) {
            if (consume(rest, ":")) return lm_refuse(err, "a POSIX class such as [:alpha:]");
            if (++inner == classes + MAX_DEPTH) return lm_refuse(err, "nesting deeper than %d", MAX_DEPTH);
            begin_class(inner, rest);
        } else {
            LM_TRY(read_member(&inner->members, rest, err));
        }
    }
    return lm_refuse(err, "a '[' without its ']'");
}

/* This reads what stands for one character: a literal, an escape or a class. `rest` is not empty, and `set` is. */
static lm_status read_set(lm_character_set *set, lm_span *rest, bool ignores_case, lm_error *err) {
    if (consume(rest, ".")) {
        lm_set_add(set, '\n', '\n');
        lm_set_invert(set);
        return LM_OK;
    }
    if (consume(rest, "[")) {
        open_class classes[MAX_DEPTH] = {0};
        lm_status status = read_classes(classes, rest, ignores_case, err);
        lm_set_unite(set, &classes[0].before);
        for (int i = 0; i < MAX_DEPTH; i++) {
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

enum { NO_ATOM = -1, MAX_REPEATS = 65535 };

typedef struct {
    int64_t start; /* The group starts at this offset in the outline's text. */
    bool ignores_case;
    bool is_implied; /* (?i) has opened it, and it lasts until the group round it ends. */
    bool is_lookaround;
    bool may_be_empty;      /* One of its finished branches can match the empty text. */
    bool branch_takes_text; /* The branch takes text before its last atom. */
} group;

typedef struct {
    lm_pattern_outline *outline;
    lm_span rest;
    group groups[MAX_DEPTH + 1]; /* groups[0] is the whole pattern. */
    int depth;
    int64_t atom;         /* What a quantifier would repeat starts here. */
    bool repeated;        /* The atom ends in a quantifier. */
    bool atom_takes_text; /* The atom cannot match the empty text. */
} reader;

static void emit(lm_pattern_outline *outline, const char *text) {
    lm_text_append_span(&outline->text, lm_span_of(text));
}

static lm_character_set *emit_set(lm_pattern_outline *outline) {
    lm_text_append_point(&outline->text, LM_SET_MARK);
    outline->sets = lm_grow(outline->sets, &outline->set_capacity, outline->set_count + 1, sizeof *outline->sets);
    outline->sets[outline->set_count] = (lm_character_set){0};
    return &outline->sets[outline->set_count++];
}

/* This returns false, and reads nothing, unless an anchor comes next. ^ and $ are those of a line. */
static bool read_anchor(reader *in, lm_status *status, lm_error *err) {
    static const char *const anchors[][2] = {{"^", "(?:\\A|(?<=\\n)(?!\\z))"},
                                             {"$", "(?=\\n|\\z)"},
                                             {"\\A", "\\A"},
                                             {"\\G", "\\G"},
                                             {"\\z", "\\z"},
                                             {"\\Z", "(?=\\n?\\z)"},
                                             {"\\b", "(?:(?<=@)(?!@)|(?<!@)(?=@))"},
                                             {"\\B", "(?:(?<=@)(?=@)|(?<!@)(?!@))"}};
    for (int i = 0; i < LM_COUNT_OF(anchors); i++) {
        if (!consume(&in->rest, anchors[i][0])) continue;
        for (const char *at = anchors[i][1]; *at && !*status; at++) {
            lm_span word = lm_span_of("\\w");
            if (*at == LM_SET_MARK)
                *status = read_set(emit_set(in->outline), &word, false, err);
            else
                lm_text_append(&in->outline->text, at, 1);
        }
        return true;
    }
    return false;
}

static lm_status open_group(reader *in, lm_error *err) {
    static const char *const same_in_both[] = {"?:", "?=", "?!", "?<=", "?<!", "?>"};
    if (in->depth == MAX_DEPTH) return lm_refuse(err, "nesting deeper than %d", MAX_DEPTH);
    group *opened = &in->groups[++in->depth];
    *opened = (group){in->outline->text.bytes, opened[-1].ignores_case, consume(&in->rest, "?i)")};
    const char *kind = NULL;
    if (opened->is_implied || consume(&in->rest, "?i:")) {
        opened->ignores_case = true;
        kind = "?:";
    }
    for (int i = 0; i < LM_COUNT_OF(same_in_both) && !kind; i++)
        if (consume(&in->rest, same_in_both[i])) kind = same_in_both[i];
    if (!kind && consume(&in->rest, "?"))
        return lm_refuse(err, "the group (?%.*s", in->rest.bytes ? lm_utf8_length(in->rest.data[0]) : 0, in->rest.data);
    opened->is_lookaround = kind && strpbrk(kind, "=!");
    emit(in->outline, "(");
    emit(in->outline, kind ? kind : "?:");
    return LM_OK;
}

static void end_atom(reader *in) {
    in->groups[in->depth].branch_takes_text |= in->atom_takes_text;
    in->atom = NO_ATOM;
    in->repeated = in->atom_takes_text = false;
}

static void end_branch(reader *in) {
    end_atom(in);
    group *inner = &in->groups[in->depth];
    inner->may_be_empty |= !inner->branch_takes_text;
    inner->branch_takes_text = false;
}

/* The group that ends becomes the atom. */
static void end_group(reader *in) {
    end_branch(in);
    emit(in->outline, ")");
    const group *ended = &in->groups[in->depth--];
    in->atom = ended->start;
    in->atom_takes_text = !ended->may_be_empty && !ended->is_lookaround;
}

static void close_implied_groups(reader *in) {
    while (in->groups[in->depth].is_implied)
        end_group(in);
}

static lm_status close_group(reader *in, lm_error *err) {
    close_implied_groups(in);
    if (in->depth == 0) return lm_refuse(err, "a ')' without its '('");
    end_group(in);
    return LM_OK;
}

/* This returns -1 if there are no digits. */
static int read_count(lm_span *rest) {
    int count = -1;
    for (; rest->bytes > 0 && isdigit(rest->data[0]); skip(rest, 1))
        if (count <= MAX_REPEATS) count = (count < 0 ? 0 : count * 10) + rest->data[0] - '0';
    return count;
}

typedef struct {
    char text[32];
} quantifier;

/* A '{' that opens no interval is a literal. After an interval '+' is a further quantifier, and so is '?' after {n}. */
static bool read_interval(quantifier *out, lm_span *rest) {
    lm_span after = *rest;
    if (!consume(&after, "{")) return false;
    int fewest = read_count(&after);
    bool has_comma = consume(&after, ",");
    int most = has_comma ? read_count(&after) : fewest;
    if ((fewest < 0 && most < 0) || !consume(&after, "}")) return false;
    const char *lazy = has_comma && consume(&after, "?") ? "?" : "";
    if (most < 0)
        snprintf(out->text, sizeof out->text, "{%d,}%s", fewest, lazy);
    else
        snprintf(out->text, sizeof out->text, "{%d,%d}%s", fewest < 0 ? 0 : fewest, most, lazy);
    *rest = after;
    return true;
}

static bool read_quantifier(quantifier *out, lm_span *rest) {
    static const quantifier signs[] = {{"*?"}, {"*+"}, {"*"}, {"+?"}, {"++"}, {"+"}, {"??"}, {"?+"}, {"?"}};
    for (int i = 0; i < LM_COUNT_OF(signs); i++) {
        *out = signs[i];
        if (consume(rest, out->text)) return true;
    }
    return read_interval(out, rest);
}

static lm_status repeat_atom(reader *in, const quantifier *repeats, lm_error *err) {
    if (in->atom == NO_ATOM) return lm_refuse(err, "a quantifier with nothing to repeat");
    /* The two engines leave such a loop at different moments. */
    if (!in->atom_takes_text && repeats->text[0] != '?') return lm_refuse(err, "repeating what can be empty");
    in->atom_takes_text &= repeats->text[0] == '+' || (repeats->text[0] == '{' && repeats->text[1] != '0');
    if (in->repeated) {
        lm_text *text = &in->outline->text;
        size_t atom_bytes = (size_t)(text->bytes - in->atom);
        emit(in->outline, "(?:)");
        memmove(text->data + in->atom + 3, text->data + in->atom, atom_bytes);
        memcpy(text->data + in->atom, (char[]){'(', '?', ':'}, 3);
    }
    emit(in->outline, repeats->text);
    in->repeated = true;
    return LM_OK;
}

/* Without regard to case, these would also match one character: a sharp s or a ligature. */
static bool starts_with_folded_pair(lm_span text) {
    static const char pairs[][3] = {"ss", "st", "ff", "fi", "fl"};
    for (int i = 0; i < LM_COUNT_OF(pairs) && text.bytes >= 2; i++)
        if (tolower(text.data[0]) == pairs[i][0] && tolower(text.data[1]) == pairs[i][1]) return true;
    return false;
}

static lm_status read_element(reader *in, lm_error *err) {
    quantifier repeats;
    if (read_quantifier(&repeats, &in->rest)) return repeat_atom(in, &repeats, err);
    end_atom(in);
    lm_status status = LM_OK;
    if (read_anchor(in, &status, err)) return status;
    if (consume(&in->rest, "(")) return open_group(in, err);
    if (consume(&in->rest, ")")) return close_group(in, err);
    if (consume(&in->rest, "|")) {
        end_branch(in);
        emit(in->outline, "|");
        return LM_OK;
    }
    bool ignores_case = in->groups[in->depth].ignores_case;
    if (ignores_case && starts_with_folded_pair(in->rest)) return lm_refuse(err, "'%.2s' under (?i)", in->rest.data);
    in->atom = in->outline->text.bytes;
    in->atom_takes_text = true;
    return read_set(emit_set(in->outline), &in->rest, ignores_case, err);
}

lm_status lm_outline_regex(lm_pattern_outline *outline, lm_span regex, lm_error *err) {
    reader in = {.outline = outline, .rest = regex, .atom = NO_ATOM};
    while (in.rest.bytes > 0)
        LM_TRY(read_element(&in, err));
    close_implied_groups(&in);
    return in.depth == 0 ? LM_OK : lm_refuse(err, "a '(' without its ')'");
}

void lm_outline_literal(lm_pattern_outline *outline, lm_span literal) {
    for (int64_t at = 0; at < literal.bytes; at += lm_utf8_length(literal.data[at])) {
        int32_t point = lm_utf8_decode(literal.data + at);
        lm_set_add(emit_set(outline), point, point);
    }
}

void lm_outline_free(lm_pattern_outline *outline) {
    for (int64_t i = 0; i < outline->set_count; i++)
        free(outline->sets[i].ranges);
    free(outline->sets);
    free(outline->text.data);
}
