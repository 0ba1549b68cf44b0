/* NFC, NFD, NFKC and NFKD follow Unicode 9, since the library leaves later characters alone. utf8proc has the mappings,
 * which never change once made. Its own normalizer knows more characters, and takes quadratic time to order marks. */
#include <stdlib.h>
#include <utf8proc.h>

#include "common/text/components.h"
#include "common/text/unicode/properties.h"
#include "common/text/unicode/utf8.h"

enum { LONGEST_DECOMPOSITION = 18, POINT_BITS = 21, POINT_MASK = (1 << POINT_BITS) - 1, CLASSES = 256 };

/* Each decomposed character is its combining class << POINT_BITS | its code point. */
typedef lm_ids decomposed;

static int class_of(int32_t item) {
    return item >> POINT_BITS;
}

static void decompose(decomposed *out, const uint16_t *properties, int32_t point, bool compatible) {
    if (!(properties[point] & LM_IS_NORMALIZED)) {
        lm_ids_push(out, point);
        return;
    }
    int32_t *parts = lm_ids_reserve(out, LONGEST_DECOMPOSITION);
    utf8proc_option_t options = UTF8PROC_DECOMPOSE | (compatible ? UTF8PROC_COMPAT : 0);
    int64_t count = utf8proc_decompose_char(point, parts, LONGEST_DECOMPOSITION, options, NULL);
    for (int64_t i = 0; i < count; i++)
        parts[i] |= utf8proc_get_property(parts[i])->combining_class << POINT_BITS;
    out->count += count;
}

/* This is a counting sort, so it is stable and linear. */
static void sort_marks(int32_t *marks, int64_t count) {
    int64_t next[CLASSES + 1] = {0};
    int32_t *unsorted = memcpy(lm_alloc(count, sizeof *marks), marks, (size_t)count * sizeof *marks);
    for (int64_t i = 0; i < count; i++)
        next[class_of(unsorted[i]) + 1]++;
    for (int i = 1; i < CLASSES; i++)
        next[i] += next[i - 1];
    for (int64_t i = 0; i < count; i++)
        marks[next[class_of(unsorted[i])]++] = unsorted[i];
    free(unsorted);
}

static void order_marks(decomposed *text) {
    for (int64_t start = 0, end; start < text->count; start = end + 1) {
        bool sorted = true;
        for (end = start; end < text->count && class_of(text->data[end]) > 0; end++)
            sorted &= end == start || class_of(text->data[end - 1]) <= class_of(text->data[end]);
        if (!sorted) sort_marks(text->data + start, end - start);
    }
}

/* Only marks, and Hangul's vowels and final consonants, join what comes before them. */
static bool may_join(const uint16_t *properties, int32_t point) {
    return (properties[point] & LM_IS_ACCENT) || (point >= 0x1161 && point <= 0x1175) ||
           (point >= 0x11a8 && point <= 0x11c2);
}

static bool join(int32_t *starter, const uint16_t *properties, int32_t point) {
    int32_t pair[3] = {*starter, point};
    if (!may_join(properties, point) || utf8proc_normalize_utf32(pair, 2, UTF8PROC_COMPOSE | UTF8PROC_STABLE) != 1 ||
        !(properties[pair[0]] & LM_IS_NORMALIZED))
        return false;
    *starter = pair[0];
    return true;
}

static void compose(decomposed *text, const uint16_t *properties) {
    int64_t kept = 0, starter = -1;
    for (int64_t i = 0; i < text->count; i++) {
        int32_t item = text->data[i];
        bool reaches = starter >= 0 && (starter == kept - 1 || class_of(text->data[kept - 1]) < class_of(item));
        if (reaches && join(&text->data[starter], properties, item & POINT_MASK)) continue;
        if (class_of(item) == 0) starter = kept;
        text->data[kept++] = item;
    }
    text->count = kept;
}

/* This returns the start of the first character from `at` on that a normal form may change, or that may change the one
 * before. */
static int64_t inert_end(const uint16_t *properties, lm_span text, int64_t at) {
    while ((at = lm_ascii_end(text, at)) < text.bytes) {
        int32_t point = lm_utf8_decode(text.data + at);
        if ((properties[point] & LM_IS_NORMALIZED) || may_join(properties, point)) break;
        at += lm_utf8_length(text.data[at]);
    }
    return at;
}

typedef struct {
    bool compatible, composes;
} form;

static bool apply(lm_text *out, lm_search *search, const void *state, lm_span text) {
    (void)search;
    const form *self = state;
    const uint16_t *properties = lm_character_properties();
    decomposed run = {0};
    for (int64_t at = 0; at < text.bytes;) {
        int64_t start = inert_end(properties, text, at);
        if (start > at && start < text.bytes) start = lm_utf8_previous(text, start);
        lm_text_append(out, text.data + at, start - at);
        run.count = 0;
        for (at = start; at < text.bytes && (at == start || text.data[at] >= 0x80); at += lm_utf8_length(text.data[at]))
            decompose(&run, properties, lm_utf8_decode(text.data + at), self->compatible);
        order_marks(&run);
        if (self->composes) compose(&run, properties);
        for (int64_t i = 0; i < run.count; i++)
            lm_text_append_point(out, run.data[i] & POINT_MASK);
    }
    free(run.data);
    return true;
}

static lm_status load(void **state, json_t *json, lm_error *err) {
    (void)err;
    form *self = *state = lm_alloc(1, sizeof *self);
    *self = (form){strchr(lm_component_type(json), 'K') != NULL, strchr(lm_component_type(json), 'C') != NULL};
    return LM_OK;
}

const lm_normalizer_kind lm_nfc = {{"NFC", load, free}, apply}, lm_nfd = {{"NFD", load, free}, apply},
                         lm_nfkc = {{"NFKC", load, free}, apply}, lm_nfkd = {{"NFKD", load, free}, apply};
