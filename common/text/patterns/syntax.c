#include "common/text/patterns/syntax.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/text/patterns/set_syntax.h"
#include "common/text/unicode/utf8.h"

enum { NO_ATOM = -1, MAX_REPEATS = 65535 };

typedef struct {
    int64_t start; /* in the outline's text */
    bool ignores_case;
    bool is_implied; /* opened by (?i), which lasts until the group round it ends */
    bool is_lookaround;
    bool may_be_empty;      /* in one of its finished branches */
    bool branch_takes_text; /* before the last atom */
} group;

typedef struct {
    lm_pattern_outline *outline;
    lm_span rest;
    group groups[LM_MAX_PATTERN_DEPTH + 1]; /* groups[0] is the whole pattern */
    int depth;
    int64_t atom;         /* where what a quantifier would repeat starts */
    bool repeated;        /* the atom ends in a quantifier */
    bool atom_takes_text; /* it cannot match the empty text */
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

/* Says false, and reads nothing, unless an anchor comes next. ^ and $ are those of a line. */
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
        if (!lm_accept(&in->rest, anchors[i][0])) continue;
        for (const char *at = anchors[i][1]; *at && !*status; at++) {
            lm_span word = lm_span_of("\\w");
            if (*at == LM_SET_MARK)
                *status = lm_read_set(emit_set(in->outline), &word, false, err);
            else
                lm_text_append(&in->outline->text, at, 1);
        }
        return true;
    }
    return false;
}

static lm_status open_group(reader *in, lm_error *err) {
    static const char *const same_in_both[] = {"?:", "?=", "?!", "?<=", "?<!", "?>"};
    if (in->depth == LM_MAX_PATTERN_DEPTH) return lm_refuse(err, "nesting deeper than %d", LM_MAX_PATTERN_DEPTH);
    group *opened = &in->groups[++in->depth];
    *opened = (group){in->outline->text.bytes, opened[-1].ignores_case, lm_accept(&in->rest, "?i)")};
    const char *kind = NULL;
    if (opened->is_implied || lm_accept(&in->rest, "?i:")) {
        opened->ignores_case = true;
        kind = "?:";
    }
    for (int i = 0; i < LM_COUNT_OF(same_in_both) && !kind; i++)
        if (lm_accept(&in->rest, same_in_both[i])) kind = same_in_both[i];
    if (!kind && lm_accept(&in->rest, "?"))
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

/* It becomes the atom. */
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

/* -1 without digits. */
static int read_count(lm_span *rest) {
    int count = -1;
    for (; rest->bytes > 0 && isdigit(rest->data[0]); lm_skip(rest, 1))
        if (count <= MAX_REPEATS) count = (count < 0 ? 0 : count * 10) + rest->data[0] - '0';
    return count;
}

typedef struct {
    char text[32];
} quantifier;

/* A '{' that opens no interval is a literal. After an interval '+' is a further quantifier, and so is '?' after {n}. */
static bool read_interval(quantifier *out, lm_span *rest) {
    lm_span after = *rest;
    if (!lm_accept(&after, "{")) return false;
    int fewest = read_count(&after);
    bool has_comma = lm_accept(&after, ",");
    int most = has_comma ? read_count(&after) : fewest;
    if ((fewest < 0 && most < 0) || !lm_accept(&after, "}")) return false;
    const char *lazy = has_comma && lm_accept(&after, "?") ? "?" : "";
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
        if (lm_accept(rest, out->text)) return true;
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
    if (lm_accept(&in->rest, "(")) return open_group(in, err);
    if (lm_accept(&in->rest, ")")) return close_group(in, err);
    if (lm_accept(&in->rest, "|")) {
        end_branch(in);
        emit(in->outline, "|");
        return LM_OK;
    }
    bool ignores_case = in->groups[in->depth].ignores_case;
    if (ignores_case && starts_with_folded_pair(in->rest)) return lm_refuse(err, "'%.2s' under (?i)", in->rest.data);
    in->atom = in->outline->text.bytes;
    in->atom_takes_text = true;
    return lm_read_set(emit_set(in->outline), &in->rest, ignores_case, err);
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
    *outline = (lm_pattern_outline){0};
}
