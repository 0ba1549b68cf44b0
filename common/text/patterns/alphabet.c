#include "common/text/patterns/alphabet.h"

#include <stdio.h>
#include <stdlib.h>

#include "common/text/unicode/properties.h"
#include "common/text/unicode/utf8.h"

enum { FIRST_WIDE = 0x80, LETTERS = FIRST_WIDE + LM_WIDE_LETTERS };

/* Leaves its marks in of_point. */
static void find_starts(lm_alphabet *alphabet, const lm_character_set *sets, int64_t set_count) {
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

/* For ascending points; *range starts at 0. */
static bool has_next(const lm_character_set *set, int64_t *range, int32_t point) {
    while (*range < set->count && set->ranges[*range].end <= point)
        ++*range;
    return *range < set->count && set->ranges[*range].first <= point;
}

/* Splits each letter into its part inside the set and its part outside. */
static bool refine(lm_alphabet *alphabet, const lm_character_set *set) {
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

bool lm_alphabet_make(lm_alphabet *alphabet, const lm_character_set *sets, int64_t set_count) {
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

void lm_alphabet_free(lm_alphabet *alphabet) {
    free(alphabet->starts);
    free(alphabet->letters);
    free(alphabet->of_point);
    *alphabet = (lm_alphabet){0};
}

void lm_alphabet_write_class(lm_text *out, const lm_alphabet *alphabet, const lm_character_set *set) {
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

void lm_alphabet_spell(lm_text *out, const lm_alphabet *alphabet, lm_span text) {
    for (int64_t at = 0; at < text.bytes;) {
        int64_t end = lm_ascii_end(text, at);
        lm_text_append(out, text.data + at, end - at);
        uint8_t *letters = lm_text_reserve(out, text.bytes - end);
        for (at = end; at < text.bytes && text.data[at] >= FIRST_WIDE; at += lm_utf8_length(text.data[at]))
            *letters++ = alphabet->of_point[lm_utf8_decode(text.data + at)];
        out->bytes = letters - out->data;
    }
}
