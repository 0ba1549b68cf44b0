/* In plain ASCII, whether a word starts at a byte depends only on that byte and its nearest neighbours, so 64 bytes
 * are decided at once, a bit for each, with no branch to mispredict. Whatever is harder goes a word at a time. */
#include "common/text/pre_tokenizers/words.h"

#include "common/text/pre_tokenizers/blocks.h"
#include "common/text/word_patterns.h"

static inline uint64_t first_of_run(uint64_t bits) {
    return bits & ~(bits << 1);
}

/* The starts hold up to two bytes before the first hard one. */
typedef struct {
    uint64_t starts, hard;
} verdict;

static inline verdict gpt2_starts(lm_classes is) {
    uint64_t other = ~(is.letter | is.digit | is.white);
    uint64_t bodies = (first_of_run(is.letter) | first_of_run(is.digit) | first_of_run(other)) & ~(is.space << 1);
    uint64_t last_white = is.white & ~(is.white >> 1);
    return (verdict){bodies | first_of_run(is.white) | last_white, is.wide | (bodies & is.apostrophe)};
}

static inline verdict llama3_starts(lm_classes is, bool single_digits) {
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
        verdict found = pattern == LM_GPT2_WORDS ? gpt2_starts(lm_classify(text.data + block))
                                                 : llama3_starts(lm_classify(text.data + block), single_digits);
        if (text.bytes - block < LM_BLOCK) found.hard |= UINT64_C(1) << (text.bytes - block);
        uint64_t before_hard = (found.hard - 1) & ~found.hard;
        lm_span *piece = lm_piece_reserve(sink, LM_BLOCK);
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
