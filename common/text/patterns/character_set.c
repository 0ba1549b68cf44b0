#include "common/text/patterns/character_set.h"

#include <stdlib.h>
#include <strings.h>

#include "common/text/unicode/properties.h"
#include "common/text/unicode/table.h"
#include "common/text/unicode/utf8.h"

void lm_set_add(lm_character_set *set, int32_t first, int32_t last) {
    set->ranges = lm_grow(set->ranges, &set->capacity, set->count + 1, sizeof *set->ranges);
    set->ranges[set->count++] = (lm_range){first, last + 1};
}

void lm_set_add_whitespace(lm_character_set *set) {
    enum { LAST_WHITESPACE = 0x3000 };
    for (int32_t point = 0; point <= LAST_WHITESPACE; point++)
        if (lm_is_whitespace(point)) lm_set_add(set, point, point);
}

static bool is_named(lm_span name, const char *wanted, size_t bytes) {
    return name.bytes == (int64_t)bytes && strncasecmp((const char *)name.data, wanted, bytes) == 0;
}

/* The result has a bit for each category that `name` covers. */
static uint32_t categories_named(lm_span name) {
    static const char *const groups[] = {"Letter", "Mark", "Number", "Punctuation", "Symbol"};
    for (int i = 0; i < LM_COUNT_OF(groups); i++)
        if (is_named(name, groups[i], strlen(groups[i]))) name.bytes = 1;
    uint32_t categories = 0;
    for (size_t at = 0; at < strlen(LM_CATEGORY_NAMES); at += 2)
        if (is_named(name, &LM_CATEGORY_NAMES[at], 1) || is_named(name, &LM_CATEGORY_NAMES[at], 2))
            categories |= 1u << at / 2;
    return categories;
}

static uint32_t flag_named(lm_span name) {
    static const struct {
        const char *name;
        uint32_t flag;
    } flags[] = {{"_digit", LM_IS_DIGIT}, {"_punctuation", LM_IS_PUNCTUATION}, {"_word", LM_IS_WORD}};
    for (int i = 0; i < LM_COUNT_OF(flags); i++)
        if (is_named(name, flags[i].name, strlen(flags[i].name))) return flags[i].flag;
    return 0;
}

static unsigned script_named(lm_span name) {
    for (unsigned i = 0; lm_script_names[i]; i++)
        if (is_named(name, lm_script_names[i], strlen(lm_script_names[i]))) return i + 1;
    return 0;
}

bool lm_set_add_property(lm_character_set *set, lm_span name) {
    uint32_t categories = categories_named(name), flag = flag_named(name), script = script_named(name);
    lm_run_table table = script ? lm_script_table : lm_property_table;
    for (int i = 0; i < table.count; i++) {
        lm_run run = lm_run_at(table, i);
        if (script ? run.value == script : (run.value & flag) || (categories >> (run.value & LM_CATEGORY_BITS) & 1))
            lm_set_add(set, run.first, run.end - 1);
    }
    lm_set_tidy(set);
    return categories || flag || script;
}

static int compare_ranges(const void *left, const void *right) {
    return ((const lm_range *)left)->first - ((const lm_range *)right)->first;
}

void lm_set_tidy(lm_character_set *set) {
    if (set->count == 0) return;
    qsort(set->ranges, (size_t)set->count, sizeof *set->ranges, compare_ranges);
    lm_range *last = set->ranges;
    for (const lm_range *range = last + 1; range < set->ranges + set->count; range++) {
        if (range->first > last->end)
            *++last = *range;
        else if (range->end > last->end)
            last->end = range->end;
    }
    set->count = last + 1 - set->ranges;
}

void lm_set_invert(lm_character_set *set) {
    lm_set_tidy(set);
    lm_character_set gaps = {0};
    int32_t first = 0;
    for (int64_t i = 0; i < set->count; i++) {
        if (set->ranges[i].first > first) lm_set_add(&gaps, first, set->ranges[i].first - 1);
        first = set->ranges[i].end;
    }
    if (first < LM_CODE_POINTS) lm_set_add(&gaps, first, LM_CODE_POINTS - 1);
    free(set->ranges);
    *set = gaps;
}

void lm_set_unite(lm_character_set *set, lm_character_set *other) {
    for (int64_t i = 0; i < other->count; i++)
        lm_set_add(set, other->ranges[i].first, other->ranges[i].end - 1);
    free(other->ranges);
    *other = (lm_character_set){0};
    lm_set_tidy(set);
}

void lm_set_intersect(lm_character_set *set, lm_character_set *other) {
    lm_set_invert(set);
    lm_set_invert(other);
    lm_set_unite(set, other);
    lm_set_invert(set);
}

bool lm_set_has(const lm_character_set *set, int32_t point) {
    for (int64_t i = 0; i < set->count; i++)
        if (point >= set->ranges[i].first && point < set->ranges[i].end) return true;
    return false;
}
