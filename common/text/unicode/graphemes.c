#include "common/text/unicode/graphemes.h"

#include <pthread.h>

#include "common/text/unicode/table.h"
#include "common/text/unicode/utf8.h"

/* A character's class is a set of these, in the order of grapheme_runs in tests/support/unicode_table.py. */
enum {
    CONTROL = 1 << 0,
    JOINS_PREVIOUS = 1 << 1,
    JOINS_NEXT = 1 << 2,
    CONSONANT = 1 << 3, /* It is part of an Indic conjunct: consonant, linker, consonant. */
    LINKER = 1 << 4,
    WITHIN_CONJUNCT = 1 << 5, /* It may stand on either side of the linker. */
    PICTOGRAPH = 1 << 6,      /* It is part of an emoji: pictograph, zero width joiner, pictograph. */
    WITHIN_EMOJI = 1 << 7,    /* It may stand before the joiner. */
    JAMO_LEADING = 1 << 8,
    JAMO_VOWEL = 1 << 9,
    JAMO_TRAILING = 1 << 10,
};

enum { ZERO_WIDTH_JOINER = 0x200d, FIRST_SYLLABLE = 0xac00, LAST_SYLLABLE = 0xd7a3, SYLLABLE_ENDINGS = 28 };

static uint16_t classes[LM_CODE_POINTS];

static void expand_runs(void) {
    lm_expand_runs(classes, lm_grapheme_table);
}

static bool is_syllable(int32_t point) {
    return point >= FIRST_SYLLABLE && point <= LAST_SYLLABLE;
}

static bool continue_hangul(int32_t previous, int32_t next) {
    unsigned ending = classes[previous];
    if (is_syllable(previous)) ending = (previous - FIRST_SYLLABLE) % SYLLABLE_ENDINGS ? JAMO_TRAILING : JAMO_VOWEL;
    if (ending & JAMO_LEADING) return (classes[next] & (JAMO_LEADING | JAMO_VOWEL)) || is_syllable(next);
    if (ending & JAMO_VOWEL) return classes[next] & (JAMO_VOWEL | JAMO_TRAILING);
    return ending & classes[next] & JAMO_TRAILING;
}

/* This tells what the cluster ends in so far. */
typedef struct {
    int32_t last;
    bool consonant, linked_consonant, pictograph, joined_pictograph, half_a_flag;
} cluster;

static bool is_regional_indicator(int32_t point) {
    return point >= 0x1f1e6 && point <= 0x1f1ff;
}

static cluster extended(cluster before, int32_t point) {
    unsigned kind = classes[point];
    bool in_conjunct = before.consonant && (kind & WITHIN_CONJUNCT);
    return (cluster){.last = point,
                     .consonant = in_conjunct || (kind & CONSONANT),
                     .linked_consonant = in_conjunct && (before.linked_consonant || (kind & LINKER)),
                     .pictograph = (kind & PICTOGRAPH) || (before.pictograph && (kind & WITHIN_EMOJI)),
                     .joined_pictograph = before.pictograph && point == ZERO_WIDTH_JOINER,
                     .half_a_flag = !before.half_a_flag && is_regional_indicator(point)};
}

static bool takes(cluster self, int32_t point) {
    unsigned last = classes[self.last], next = classes[point];
    if ((last | next) & CONTROL) return self.last == '\r' && point == '\n';
    return (next & JOINS_PREVIOUS) || (last & JOINS_NEXT) || continue_hangul(self.last, point) ||
           (self.linked_consonant && (next & CONSONANT)) || (self.joined_pictograph && (next & PICTOGRAPH)) ||
           (self.half_a_flag && is_regional_indicator(point));
}

int64_t lm_grapheme_end(lm_span text, int64_t start) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, expand_runs);
    cluster self = {0};
    int64_t end = start;
    do {
        self = extended(self, lm_utf8_decode(text.data + end));
        end += lm_utf8_length(text.data[end]);
    } while (end < text.bytes && takes(self, lm_utf8_decode(text.data + end)));
    return end;
}
