/* The normalizers Lowercase, StripAccents and Nmt take each character by itself. */
#include "common/text/components.h"
#include "common/text/unicode/properties.h"
#include "common/text/unicode/utf8.h"

static inline bool map_characters(lm_text *out, lm_span text, void (*map)(lm_text *out, int32_t point)) {
    int64_t before = out->bytes;
    bool keeps_opening = true;
    for (int64_t at = 0; at < text.bytes; at += lm_utf8_length(text.data[at])) {
        map(out, lm_utf8_decode(text.data + at));
        keeps_opening &= out->bytes > before;
    }
    return keeps_opening;
}

static void lower(lm_text *out, int32_t point) {
    lm_text_append_point(out, lm_lower_case(point));
    if (point == 0x130) lm_text_append_point(out, 0x307); /* This is the dot of a dotted I. */
}

static void keep_unless_accent(lm_text *out, int32_t point) {
    if (point < 0x80 || !(lm_character_properties()[point] & LM_IS_ACCENT)) lm_text_append_point(out, point);
}

static void clean_controls(lm_text *out, int32_t point) {
    bool is_blank = point == '\t' || point == '\n' || point == '\f' || point == '\r' || point == 0x1680 ||
                    (point >= 0x200b && point <= 0x200f) || point == 0x2028 || point == 0x2029 || point == 0x2581 ||
                    point == 0xfeff || point == 0xfffd;
    bool is_control = (point > 0 && point < ' ') || point == 0x7f || point == 0x8f || point == 0x9f;
    if (is_blank || !is_control) lm_text_append_point(out, is_blank ? ' ' : point);
}

static bool apply_lowercase(lm_text *out, lm_search *search, const void *state, lm_span text) {
    (void)search, (void)state;
    return map_characters(out, text, lower);
}

static bool apply_strip_accents(lm_text *out, lm_search *search, const void *state, lm_span text) {
    (void)search, (void)state;
    return map_characters(out, text, keep_unless_accent);
}

static bool apply_nmt(lm_text *out, lm_search *search, const void *state, lm_span text) {
    (void)search, (void)state;
    return map_characters(out, text, clean_controls);
}

const lm_normalizer_kind lm_lowercase = {{"Lowercase"}, apply_lowercase};
const lm_normalizer_kind lm_strip_accents = {{"StripAccents"}, apply_strip_accents};
const lm_normalizer_kind lm_nmt = {{"Nmt"}, apply_nmt};
