#include "common/text/patterns/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/text/patterns/syntax.h"
#include "common/text/unicode/properties.h"
#include "common/text/unicode/utf8.h"

/* A match may backtrack this much. The stack is address space, apart from the thread's, and is touched only as used. */
enum { STEPS = 10 * 1000 * 1000, STEPS_PER_CHARACTER = 32, FIRST_STACK_BYTES = 32 << 10, STACK_BYTES = 256 << 20 };

enum { FIRST_WIDE = 0x80, WIDE_LETTERS = 128, LETTERS = FIRST_WIDE + WIDE_LETTERS };

/* An alphabet has the characters that a pattern can tell apart, as bytes. ASCII stands for itself. Beyond it,
 * characters that lie in the same ones of the pattern's sets share a letter, from 0x80 on. */
typedef struct {
    int32_t *starts;  /* [count] ascend, and no set begins or ends between one and the next. */
    uint8_t *letters; /* [count] */
    int64_t count;
    uint8_t *of_point; /* [LM_CODE_POINTS] */
} pattern_alphabet;

struct lm_pattern {
    pattern_alphabet alphabet;
    pcre2_code *code;
    bool is_machine_code;
};

struct lm_matcher {
    pcre2_match_data *match;
    pcre2_match_context *context;
    pcre2_jit_stack *stack;
    lm_text spelt;

    const lm_pattern *pattern;
    lm_span text, letters;
    int64_t from, last_end; /* These count letters. */
    int64_t next_wide;      /* This is the first letter beyond ASCII that extra_bytes does not cover. */
    int64_t extra_bytes;    /* The characters before next_wide have this many bytes beyond one each. */
};

/* This leaves its marks in of_point. */
static void find_starts(pattern_alphabet *alphabet, const lm_character_set *sets, int64_t set_count) {
    uint8_t *is_start = alphabet->of_point;
    memset(is_start, true, FIRST_WIDE + 1);
    for (int64_t set = 0; set < set_count; set++)
        for (int64_t i = 0; i < sets[set].count; i++)
            is_start[sets[set].ranges[i].first] = is_start[sets[set].ranges[i].end] = true;
    int64_t capacity = 0;
    for (const uint8_t *at = is_start; (at = memchr(at, true, (size_t)(is_start + LM_CODE_POINTS - at))); at++) {
        alphabet->starts = lm_grow(alphabet->starts, &capacity, alphabet->count + 1, sizeof *alphabet->starts);
        alphabet->starts[alphabet->count++] = (int32_t)(at - is_start);
    }
}

/* The points of successive calls must ascend, and *range starts at 0. */
static bool has_next(const lm_character_set *set, int64_t *range, int32_t point) {
    while (*range < set->count && set->ranges[*range].end <= point)
        ++*range;
    return *range < set->count && set->ranges[*range].first <= point;
}

/* This splits each letter into its part inside the set and its part outside. */
static bool refine(pattern_alphabet *alphabet, const lm_character_set *set) {
    uint8_t renamed[LETTERS][2] = {0};
    int next = FIRST_WIDE;
    for (int64_t i = FIRST_WIDE, range = 0; i < alphabet->count; i++) {
        uint8_t *letter = &renamed[alphabet->letters[i]][has_next(set, &range, alphabet->starts[i])];
        if (!*letter && next == LETTERS) return false;
        if (!*letter) *letter = (uint8_t)next++;
        alphabet->letters[i] = *letter;
    }
    return true;
}

/* This returns false if the sets, which are tidy, need more than WIDE_LETTERS. */
static bool make_alphabet(pattern_alphabet *alphabet, const lm_character_set *sets, int64_t set_count) {
    alphabet->of_point = lm_alloc(LM_CODE_POINTS + 1, 1);
    find_starts(alphabet, sets, set_count);
    alphabet->letters = lm_alloc(alphabet->count, 1);
    for (int64_t i = 0; i < alphabet->count; i++)
        alphabet->letters[i] = (uint8_t)(i < FIRST_WIDE ? i : FIRST_WIDE);
    for (int64_t i = 0; i < set_count; i++)
        if (!refine(alphabet, &sets[i])) return false;
    for (int64_t i = 0; i < alphabet->count; i++) {
        int32_t first = alphabet->starts[i], end = i + 1 < alphabet->count ? alphabet->starts[i + 1] : LM_CODE_POINTS;
        memset(alphabet->of_point + first, alphabet->letters[i], (size_t)(end - first));
    }
    return true;
}

/* This appends a class in PCRE2's syntax that has the letters of one of the alphabet's sets. */
static void write_class(lm_text *out, const pattern_alphabet *alphabet, const lm_character_set *set) {
    bool has[LETTERS] = {0};
    for (int64_t i = 0, range = 0; i < alphabet->count; i++)
        has[alphabet->letters[i]] = has_next(set, &range, alphabet->starts[i]);
    lm_text_append_span(out, lm_span_of(set->count > 0 ? "[" : "[^\\x00-\\xff"));
    for (unsigned letter = 0; letter < LETTERS; letter++) {
        char escape[sizeof "\\xff"];
        if (has[letter]) lm_text_append(out, escape, snprintf(escape, sizeof escape, "\\x%02x", letter));
    }
    lm_text_append_span(out, lm_span_of("]"));
}

/* This appends a letter for each character. */
static void spell(lm_text *out, const pattern_alphabet *alphabet, lm_span text) {
    for (int64_t at = 0; at < text.bytes;) {
        int64_t end = lm_ascii_end(text, at);
        lm_text_append(out, text.data + at, end - at);
        uint8_t *letters = lm_text_reserve(out, text.bytes - end);
        for (at = end; at < text.bytes && text.data[at] >= FIRST_WIDE; at += lm_utf8_length(text.data[at]))
            *letters++ = alphabet->of_point[lm_utf8_decode(text.data + at)];
        out->bytes = letters - out->data;
    }
}

static lm_status compile_outline(lm_pattern *pattern, lm_pattern_outline *outline, lm_error *err) {
    if (!make_alphabet(&pattern->alphabet, outline->sets, outline->set_count))
        return lm_refuse(err, "telling more than %d groups of characters apart", WIDE_LETTERS);
    lm_text source = {0};
    for (int64_t at = 0, set = 0; at < outline->text.bytes; at++) {
        if (outline->text.data[at] == LM_SET_MARK)
            write_class(&source, &pattern->alphabet, &outline->sets[set++]);
        else
            lm_text_append(&source, outline->text.data + at, 1);
    }
    int error;
    size_t position;
    /* With groups, the shortcuts that PCRE2 10.42's machine code takes to a possible start can give false matches. */
    uint32_t options = memchr(lm_text_span(&source).data, '(', (size_t)source.bytes) ? PCRE2_NO_START_OPTIMIZE : 0;
    pattern->code = pcre2_compile(source.data, (size_t)source.bytes, options, &error, &position, NULL);
    free(source.data);
    if (!pattern->code) {
        uint8_t reason[256] = "";
        pcre2_get_error_message(error, reason, sizeof reason);
        return lm_refuse(err, "what PCRE2 cannot run (%s)", reason);
    }
    pattern->is_machine_code = pcre2_jit_compile(pattern->code, PCRE2_JIT_COMPLETE) == 0;
    return LM_OK;
}

lm_status lm_pattern_compile(lm_pattern **pattern, lm_span source, bool is_regex, lm_error *err) {
    *pattern = NULL;
    if (source.bytes > LM_MAX_PATTERN_BYTES) return lm_refuse(err, "a length above %d bytes", LM_MAX_PATTERN_BYTES);
    lm_pattern *made = lm_alloc(1, sizeof *made);
    lm_pattern_outline outline = {0};
    lm_status status = LM_OK;
    if (is_regex)
        status = lm_outline_regex(&outline, source, err);
    else
        lm_outline_literal(&outline, source);
    if (!status) status = compile_outline(made, &outline, err);
    lm_outline_free(&outline);
    if (status) lm_pattern_free(made);
    *pattern = status ? NULL : made;
    return status;
}

void lm_pattern_free(lm_pattern *pattern) {
    if (!pattern) return;
    free(pattern->alphabet.starts);
    free(pattern->alphabet.letters);
    free(pattern->alphabet.of_point);
    pcre2_code_free(pattern->code);
    free(pattern);
}

static void *allocate(size_t bytes, void *unused) {
    (void)unused;
    return lm_alloc(1, bytes);
}

static void release(void *memory, void *unused) {
    (void)unused;
    free(memory);
}

static struct lm_matcher *new_matcher(void) {
    struct lm_matcher *matcher = lm_alloc(1, sizeof *matcher);
    pcre2_general_context *memory = pcre2_general_context_create(allocate, release, NULL);
    matcher->match = pcre2_match_data_create(1, memory);
    matcher->context = pcre2_match_context_create(memory);
    /* If it is NULL, the matcher keeps a small stack. */
    matcher->stack = pcre2_jit_stack_create(FIRST_STACK_BYTES, STACK_BYTES, memory);
    pcre2_jit_stack_assign(matcher->context, NULL, matcher->stack);
    pcre2_set_heap_limit(matcher->context, STACK_BYTES >> 10);
    pcre2_general_context_free(memory);
    return matcher;
}

void lm_search_begin(lm_search *search, const lm_pattern *pattern, lm_span text) {
    if (!search->matcher) search->matcher = new_matcher();
    struct lm_matcher *self = search->matcher;
    self->pattern = pattern;
    self->text = self->letters = text;
    self->from = self->extra_bytes = 0;
    self->last_end = -1;
    self->next_wide = lm_ascii_end(text, 0);
    if (self->next_wide < text.bytes) {
        self->spelt.bytes = 0;
        spell(&self->spelt, &pattern->alphabet, text);
        self->letters = lm_text_span(&self->spelt);
    }
    int64_t steps = STEPS + STEPS_PER_CHARACTER * self->letters.bytes;
    pcre2_set_match_limit(self->context, steps < INT32_MAX ? (uint32_t)steps : INT32_MAX);
}

/* The letters of successive calls must ascend. */
static int64_t byte_of_letter(struct lm_matcher *self, int64_t letter) {
    while (self->next_wide < letter) {
        self->extra_bytes += lm_utf8_length(self->text.data[self->next_wide + self->extra_bytes]) - 1;
        self->next_wide = lm_ascii_end(self->letters, self->next_wide + 1);
    }
    return letter + self->extra_bytes;
}

bool lm_search_next(lm_search *search) {
    struct lm_matcher *self = search->matcher;
    const size_t *found = pcre2_get_ovector_pointer(self->match);
    for (; self->from <= self->letters.bytes && !search->gave_up; self->from++) {
        int result = (self->pattern->is_machine_code ? pcre2_jit_match : pcre2_match)(
            self->pattern->code, self->letters.data, (size_t)self->letters.bytes, (size_t)self->from, 0, self->match,
            self->context);
        if (result < 0) {
            search->gave_up = result != PCRE2_ERROR_NOMATCH;
            return false;
        }
        if ((int64_t)found[1] == self->last_end) continue;
        self->from = self->last_end = (int64_t)found[1];
        search->start = byte_of_letter(self, (int64_t)found[0]);
        search->end = byte_of_letter(self, (int64_t)found[1]);
        return true;
    }
    return false;
}

void lm_search_free(lm_search *search) {
    struct lm_matcher *self = search->matcher;
    if (!self) return;
    pcre2_match_data_free(self->match);
    pcre2_match_context_free(self->context);
    pcre2_jit_stack_free(self->stack);
    free(self->spelt.data);
    free(self);
    *search = (lm_search){0};
}

void lm_pattern_replace(lm_text *out, lm_search *search, const lm_pattern *pattern, lm_span text, lm_span content) {
    int64_t copied = 0;
    for (lm_search_begin(search, pattern, text); text.bytes > 0 && lm_search_next(search); copied = search->end) {
        lm_text_append(out, text.data + copied, search->start - copied);
        lm_text_append_span(out, content);
    }
    lm_text_append(out, text.data + copied, text.bytes - copied);
}

/* Spaces come too irregularly for a branch. */
void lm_replace_byte(lm_text *out, uint8_t byte, lm_span text, lm_span content) {
    uint32_t replacement = 0;
    memcpy(&replacement, content.data, (size_t)content.bytes);
    uint8_t *at = lm_text_reserve(out, text.bytes * (int64_t)sizeof replacement);
    for (int64_t i = 0; i < text.bytes; i++) {
        int64_t hit = -(int64_t)(text.data[i] == byte);
        uint32_t bytes = text.data[i] ^ ((replacement ^ byte) & (uint32_t)hit);
        memcpy(at, &bytes, sizeof bytes);
        at += 1 + ((content.bytes - 1) & hit);
    }
    out->bytes = at - out->data;
}
