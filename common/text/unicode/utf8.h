/* This header decodes UTF-8, and tests eight bytes at once. */
#pragma once

#include "common/base/buffers.h"

static inline bool lm_utf8_continues(uint8_t byte) {
    return (byte & 0xc0) == 0x80;
}

/* The text must be valid UTF-8. */
static inline int lm_utf8_length(uint8_t lead) {
    return 1 + (lead >= 0xc0) + (lead >= 0xe0) + (lead >= 0xf0);
}

/* The text must be valid UTF-8. */
static inline int32_t lm_utf8_decode(const uint8_t *at) {
    int length = lm_utf8_length(at[0]);
    int32_t point = length == 1 ? at[0] : at[0] & (0x7f >> length);
    for (int i = 1; i < length; i++)
        point = point << 6 | (at[i] & 0x3f);
    return point;
}

/* This returns where the character that ends at `end` starts. */
static inline int64_t lm_utf8_previous(lm_span text, int64_t end) {
    while (lm_utf8_continues(text.data[--end])) {
    }
    return end;
}

static inline void lm_text_append_point(lm_text *text, int32_t point) {
    int length = 1 + (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
    uint8_t *at = lm_text_reserve(text, length);
    for (int i = length - 1; i > 0; i--, point >>= 6)
        at[i] = (uint8_t)(0x80 | (point & 0x3f));
    at[0] = (uint8_t)(length == 1 ? point : 0xff00 >> length | point);
    text->bytes += length;
}

/* This returns the length of the character at `at`; or, negated, of the broken sequence there that one U+FFFD stands
 * for. */
static inline int lm_utf8_check(const uint8_t *at, const uint8_t *end) {
    if (at[0] < 0x80) return 1;
    if (at[0] < 0xc2 || at[0] > 0xf4) return -1;
    /* The second byte's range rules out overlong forms, surrogates, and code points past U+10FFFF. */
    int low = at[0] == 0xe0 ? 0xa0 : at[0] == 0xf0 ? 0x90 : 0x80;
    int high = at[0] == 0xed ? 0x9f : at[0] == 0xf4 ? 0x8f : 0xbf;
    int length = lm_utf8_length(at[0]);
    for (int i = 1; i < length; i++, low = 0x80, high = 0xbf)
        if (at + i == end || at[i] < low || at[i] > high) return -i;
    return length;
}

/* This tests unicode's White_Space property. */
static inline bool lm_is_whitespace(int32_t point) {
    if (point < 0x80) return point == ' ' || (point >= '\t' && point <= '\r');
    return point == 0x85 || point == 0xa0 || point == 0x1680 || (point >= 0x2000 && point <= 0x200a) ||
           point == 0x2028 || point == 0x2029 || point == 0x202f || point == 0x205f || point == 0x3000;
}

/* These two return where the whitespace from `at` on ends, and where that before `end` starts. */
static inline int64_t lm_whitespace_end(lm_span text, int64_t at) {
    while (at < text.bytes && lm_is_whitespace(lm_utf8_decode(text.data + at)))
        at += lm_utf8_length(text.data[at]);
    return at;
}

static inline int64_t lm_whitespace_start(lm_span text, int64_t end) {
    while (end > 0 && lm_is_whitespace(lm_utf8_decode(text.data + lm_utf8_previous(text, end))))
        end = lm_utf8_previous(text, end);
    return end;
}

static inline uint64_t lm_load8(const uint8_t *at) {
    uint64_t word;
    memcpy(&word, at, sizeof word);
    return word;
}

#define LM_EACH_BYTE(value) (UINT64_C(0x0101010101010101) * (value))

/* These two set the top bit of the first byte that passes their test. Later bytes may be marked falsely. */
static inline uint64_t lm_mark_below_or_non_ascii(uint64_t word, uint8_t limit) {
    return ((word - LM_EACH_BYTE(limit)) | word) & LM_EACH_BYTE(0x80);
}

static inline uint64_t lm_mark_equal(uint64_t word, uint8_t value) {
    uint64_t difference = word ^ LM_EACH_BYTE(value);
    return (difference - LM_EACH_BYTE(1)) & ~difference & LM_EACH_BYTE(0x80);
}

/* This returns where the ASCII from `at` on ends. It reads nothing past the text. */
static inline int64_t lm_ascii_end(lm_span text, int64_t at) {
    for (; at + 8 <= text.bytes; at += 8) {
        uint64_t marks = lm_load8(text.data + at) & LM_EACH_BYTE(0x80);
        if (marks) return at + __builtin_ctzll(marks) / 8;
    }
    while (at < text.bytes && text.data[at] < 0x80)
        at++;
    return at;
}
