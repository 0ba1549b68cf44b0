/* In plain ASCII, whether a word starts at a byte depends only on that byte and its nearest neighbours, so 64 bytes
 * are decided at once, a bit for each, with no branch to mispredict. Whatever is harder goes a word at a time. */
#include "common/text/pre_tokenizers/words.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "common/text/word_patterns.h"

enum { BLOCK = 64, LANES = 16 };
_Static_assert((int)BLOCK <= (int)LM_TEXT_SLACK, "a block may start at the last byte");

typedef int8_t lanes __attribute__((vector_size(LANES))); /* bytes beyond ASCII are negative */

/* The sign of each lane. */
static inline uint64_t bits_of(lanes signs) {
#ifdef __SSE2__
    return (uint64_t)_mm_movemask_epi8((__m128i)signs);
#else
    const uint64_t tops = 0x8080808080808080u, gather = 0x0002040810204081u;
    uint64_t halves[2];
    memcpy(halves, &signs, sizeof halves);
    return (halves[0] & tops) * gather >> 56 | (halves[1] & tops) * gather >> 56 << 8;
#endif
}

/* Bit i is about byte i, so `x << 1` reads "after an x". */
typedef struct {
    uint64_t letter, digit, white, space, line_break, apostrophe, wide;
} classes;

static inline classes classify(const uint8_t *block) {
    classes is = {0};
#pragma GCC unroll 4
    for (int at = 0; at < BLOCK; at += LANES) {
        lanes bytes;
        memcpy(&bytes, block + at, sizeof bytes);
        lanes lower = bytes | 0x20;
        is.letter |= bits_of((lower > 'a' - 1) & (lower < 'z' + 1)) << at;
        is.digit |= bits_of((bytes > '0' - 1) & (bytes < '9' + 1)) << at;
        is.white |= bits_of(((bytes > '\t' - 1) & (bytes < '\r' + 1)) | (bytes == ' ')) << at;
        is.space |= bits_of(bytes == ' ') << at;
        is.line_break |= bits_of((bytes == '\r') | (bytes == '\n')) << at;
        is.apostrophe |= bits_of(bytes == '\'') << at;
        is.wide |= bits_of(bytes) << at;
    }
    return is;
}

static inline uint64_t first_of_run(uint64_t bits) {
    return bits & ~(bits << 1);
}

/* The starts hold up to two bytes before the first hard one. */
typedef struct {
    uint64_t starts, hard;
} verdict;

static inline verdict gpt2_starts(classes is) {
    uint64_t other = ~(is.letter | is.digit | is.white);
    uint64_t bodies = (first_of_run(is.letter) | first_of_run(is.digit) | first_of_run(other)) & ~(is.space << 1);
    uint64_t last_white = is.white & ~(is.white >> 1);
    return (verdict){bodies | first_of_run(is.white) | last_white, is.wide | (bodies & is.apostrophe)};
}

static inline verdict llama3_starts(classes is, bool single_digits) {
    uint64_t other = ~(is.letter | is.digit | is.white), blank = is.white & ~is.line_break;
    uint64_t others = first_of_run(other) & ~(is.space << 1);
    uint64_t letters = first_of_run(is.letter) & ~((others | blank) << 1);
    uint64_t whites = (first_of_run(is.white) & ~(is.line_break & other << 1)) | (blank & ~(is.white >> 1));
    uint64_t mixed_white = (blank & is.line_break << 1) | (is.line_break & blank << 1);
    uint64_t fourth_digit = is.digit & is.digit << 1 & is.digit << 2 & is.digit << 3;
    return (verdict){others | letters | whites | (single_digits ? is.digit : first_of_run(is.digit)),
                     is.wide | (others & is.apostrophe) | mixed_white | (single_digits ? 0 : fourth_digit)};
}

void lm_put_words(lm_piece_sink *sink, lm_span text, lm_word_pattern pattern) {
    bool single_digits = pattern == LM_QWEN2_WORDS;
    for (int64_t start = 0; start < text.bytes;) {
        const int64_t block = start;
        verdict found = pattern == LM_GPT2_WORDS ? gpt2_starts(classify(text.data + block))
                                                 : llama3_starts(classify(text.data + block), single_digits);
        if (text.bytes - block < BLOCK) found.hard |= UINT64_C(1) << (text.bytes - block);
        uint64_t before_hard = (found.hard - 1) & ~found.hard;
        lm_span *piece = lm_piece_room(sink, BLOCK);
        for (uint64_t ends = found.starts & before_hard >> 1 & ~UINT64_C(1); ends; ends &= ends - 1) {
            int64_t end = block + __builtin_ctzll(ends);
            *piece++ = lm_span_part(text, start, end);
            start = end;
        }
        sink->count = (int)(piece - sink->pieces);

        int64_t hard = found.hard ? block + __builtin_ctzll(found.hard) : block;
        while (start < text.bytes && (start <= hard || text.data[start + 1] >= 0x80)) {
            int64_t end = pattern == LM_GPT2_WORDS ? lm_gpt2_word_end(text, start)
                                                   : lm_llama3_word_end(text, start, single_digits ? 1 : 3);
            lm_put_piece(sink, text, start, end);
            start = end;
        }
    }
}
