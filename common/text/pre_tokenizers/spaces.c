/* This file has the pre-tokenizers WhitespaceSplit and Metaspace. */
#include <stdlib.h>

#include "common/text/components.h"
#include "common/text/pre_tokenizers/blocks.h"
#include "common/text/unicode/utf8.h"

/* This marks the bytes of the block that are whitespace, or past the end. *spill is what a character leaves for the
 * next block. */
static uint64_t white_bytes(lm_span text, int64_t block, uint64_t *spill) {
    lm_classes is = lm_classify(text.data + block);
    uint64_t past_end = text.bytes - block < LM_BLOCK ? UINT64_MAX << (text.bytes - block) : 0;
    uint64_t white = is.white | past_end | *spill;
    *spill = 0;
    for (uint64_t wide = is.wide & ~past_end; wide; wide &= wide - 1) {
        int at = __builtin_ctzll(wide);
        const uint8_t *character = text.data + block + at;
        if (lm_utf8_continues(*character) || !lm_is_whitespace(lm_utf8_decode(character))) continue;
        uint64_t bytes = (UINT64_C(1) << lm_utf8_length(*character)) - 1;
        white |= bytes << at;
        *spill = bytes >> 1 >> (LM_BLOCK - 1 - at);
    }
    return white;
}

static void split_at_whitespace(lm_piece_sink *sink, const void *state, lm_span text, bool opens_document) {
    (void)state, (void)opens_document;
    int64_t start = -1; /* A word that is under way starts here. */
    uint64_t spill = 0;
    for (int64_t block = 0; block <= text.bytes; block += LM_BLOCK) {
        uint64_t white = white_bytes(text, block, &spill), after_white = white << 1 | (start < 0);
        uint64_t starts = ~white & after_white;
        lm_span *piece = lm_piece_reserve(sink, LM_BLOCK / 2);
        for (uint64_t ends = white & ~after_white; ends; ends &= ends - 1, start = -1) {
            if (start < 0) {
                start = block + __builtin_ctzll(starts);
                starts &= starts - 1;
            }
            *piece++ = lm_span_part(text, start, block + __builtin_ctzll(ends));
        }
        sink->count = (int)(piece - sink->pieces);
        if (starts) start = block + __builtin_ctzll(starts);
    }
}

const lm_pre_tokenizer_kind lm_whitespace_split = {{"WhitespaceSplit"}, split_at_whitespace};

static lm_status load_metaspace(void **state, json_t *json, lm_error *err) {
    *state = lm_alloc(1, sizeof(lm_metaspace_settings));
    return lm_read_metaspace(*state, json, err);
}

static void split_metaspace(lm_piece_sink *sink, const void *state, lm_span text, bool opens_document) {
    const lm_metaspace_settings *self = state;
    lm_span mark = lm_setting_span(&self->mark);
    bool prepends = self->scheme == LM_PREPEND_ALWAYS || (self->scheme == LM_PREPEND_FIRST && opens_document);
    sink->altered.bytes = 0;
    if (prepends && text.data[0] != ' ' && !lm_span_starts_with(text, mark)) lm_text_append_span(&sink->altered, mark);
    bool is_plain_word =
        !memchr(text.data, ' ', (size_t)text.bytes) && !memchr(text.data, mark.data[0], (size_t)text.bytes);
    if (is_plain_word)
        lm_text_append_span(&sink->altered, text);
    else
        lm_replace_byte(&sink->altered, ' ', text, mark);
    text = lm_text_span(&sink->altered);
    int64_t start = 0;
    for (int64_t at = 1; self->splits && !is_plain_word && at < text.bytes; at++) {
        if (text.data[at] != mark.data[0] || !lm_span_starts_with(lm_span_part(text, at, text.bytes), mark)) continue;
        lm_put_piece(sink, text, start, at);
        start = at;
    }
    lm_put_piece(sink, text, start, text.bytes);
}

const lm_pre_tokenizer_kind lm_metaspace = {{"Metaspace", load_metaspace, free}, split_metaspace};
