/* ByteLevel takes two steps: GPT-2's pattern, and the spelling of bytes. */
#include <stdlib.h>

#include "common/formats/byte_tokenizer.h"
#include "common/text/pre_tokenizers/words.h"

typedef struct {
    bool prepends_space, finds_words;
} byte_level;

static lm_status load(void **state, json_t *json, lm_error *err) {
    (void)err;
    byte_level *self = *state = lm_alloc(1, sizeof *self);
    self->prepends_space = lm_json_is_on(json, "add_prefix_space");
    self->finds_words = !json_is_false(json_object_get(json, "use_regex")); /* Old files do not have this key. */
    return LM_OK;
}

static void split(lm_piece_sink *sink, const void *state, lm_span text, bool opens_document) {
    (void)opens_document;
    const byte_level *self = state;
    if (self->prepends_space && text.data[0] != ' ') {
        sink->altered.bytes = 0;
        lm_text_append(&sink->altered, " ", 1);
        lm_text_append_span(&sink->altered, text);
        text = lm_text_span(&sink->altered);
    }
    if (self->finds_words)
        lm_put_words(sink, text, LM_GPT2_WORDS);
    else
        lm_put_piece(sink, text, 0, text.bytes);
}

const lm_pre_tokenizer_kind lm_byte_level = {{"ByteLevel", load, free}, split};

static void spell(lm_piece_sink *sink, const void *state, lm_span text, bool opens_document) {
    (void)state, (void)opens_document;
    sink->altered.bytes = 0;
    lm_span spelt = lm_bytes_spelt(lm_text_reserve(&sink->altered, 2 * text.bytes), text);
    lm_put_piece(sink, spelt, 0, spelt.bytes);
}

const lm_pre_tokenizer_kind lm_spell_bytes = {{"ByteLevel"}, spell};
