/* A text passes through the raw added tokens, the normalizers, the normalized added tokens, the pre-tokenizers, the
 * model and the template. */
#include <stdlib.h>

#include "common/text/loaded.h"

/* A stage receives the pieces of one pre-tokenizer. */
typedef struct {
    lm_piece_sink sink;
    lm_encoder *encoder;
    int next_step;
    const uint8_t *opening; /* A piece that opens the document would start here. It may be NULL. */
} stage;

struct lm_encoder {
    const lm_tokenizer *tokenizer;
    bool skips_specials, met_huge_word;
    lm_ids *out;
    lm_normalizing normalizing;
    stage stages[LM_MAX_PRE_TOKENIZERS];
    lm_model_scratch model_scratch;
    lm_long_words *long_words;
};

/* This sends `text` through the pre-tokenizers from `step` on, and their pieces through the model. */
static void run_from(lm_encoder *encoder, int step, lm_span text, bool opens_document) {
    const lm_components *parts = &encoder->tokenizer->parts;
    if (step == parts->pre_tokenizer_count) {
        encoder->met_huge_word |= text.bytes > LM_MAX_WORD_BYTES;
        if (!encoder->met_huge_word)
            parts->model->encode(encoder->out, &encoder->model_scratch, parts->model_state, text);
        return;
    }
    stage *self = &encoder->stages[step];
    self->opening = opens_document ? text.data : NULL;
    parts->pre_tokenizers[step].is->split(&self->sink, parts->pre_tokenizers[step].state, text, opens_document);
    if (self->sink.count > 0) self->sink.take(&self->sink);
}

static void take_pieces(lm_piece_sink *sink) {
    const stage *self = (const stage *)sink;
    for (int i = 0; i < sink->count; i++)
        run_from(self->encoder, self->next_step, sink->pieces[i], sink->pieces[i].data == self->opening);
    sink->count = 0;
}

/* After a failure, the ids that were made since are not to be trusted. */
static bool has_failed(const lm_encoder *encoder) {
    bool failed = encoder->met_huge_word || encoder->model_scratch.lacks_unknown || encoder->normalizing.overgrown ||
                  encoder->normalizing.search.gave_up;
    for (int step = 0; step < encoder->tokenizer->parts.pre_tokenizer_count; step++)
        failed |= encoder->stages[step].sink.search.gave_up;
    return failed;
}

static void take_rare_word(lm_encoder *encoder, int next_step, lm_span word) {
    lm_ids *out = encoder->out;
    if (lm_long_words_get(out, encoder->long_words, word)) return;
    int64_t before = out->count;
    run_from(encoder, next_step, word, false);
    if (has_failed(encoder)) return;
    int64_t count = out->count - before;
    const int32_t *ids = lm_ids_reserve(out, LM_SHORT_WORD_IDS) - count;
    if (!lm_word_cache_put(encoder->tokenizer->cache, word, ids, count))
        lm_long_words_put(encoder->long_words, word, ids, count);
}

/* A hit in the cache saves all later steps. The lines of all words come from memory together. */
static void take_words(lm_piece_sink *sink) {
    const stage *self = (const stage *)sink;
    lm_word_cache *cache = self->encoder->tokenizer->cache;
    lm_ids *out = self->encoder->out;
    lm_word_key keys[LM_PIECES_AT_ONCE];
    lm_word_slot *lines[LM_PIECES_AT_ONCE];
    int count = sink->count, first = sink->pieces[0].data == self->opening;
    for (int i = first; i < count; i++) {
        keys[i] = lm_word_key_of(sink->pieces[i]);
        lines[i] = lm_word_line(cache, keys[i]);
        __builtin_prefetch(lines[i]);
    }
    if (first > 0) run_from(self->encoder, self->next_step, sink->pieces[0], true);
    for (int i = first; i < count; i++) {
        int32_t *ids = lm_ids_reserve(out, (int64_t)LM_PIECES_AT_ONCE * LM_SHORT_WORD_IDS);
        for (int found; i < count && (found = lm_word_cache_get(ids, lines[i], keys[i])) >= 0; i++)
            ids += found;
        out->count = ids - out->data;
        if (i < count) take_rare_word(self->encoder, self->next_step, sink->pieces[i]);
    }
    sink->count = 0;
}

/* Words are what the first pre-tokenizer that cuts a sample at its spaces gives, or else what the last gives. */
static bool makes_words(stage *self, const lm_components *parts, int step) {
    static const uint8_t sample[sizeof "to be or" + LM_TEXT_SLACK] = "to be or";
    parts->pre_tokenizers[step].is->split(&self->sink, parts->pre_tokenizers[step].state,
                                          lm_span_of((const char *)sample), false);
    int pieces = self->sink.count;
    self->sink.count = 0;
    return pieces >= 3 || step == parts->pre_tokenizer_count - 1;
}

lm_encoder *lm_encoder_new(const lm_tokenizer *tokenizer, lm_special_spellings specials) {
    lm_encoder *encoder = lm_alloc(1, sizeof *encoder);
    encoder->tokenizer = tokenizer;
    encoder->skips_specials = specials == LM_SPECIALS_AS_TEXT || tokenizer->splits_special_tokens;
    encoder->long_words = lm_long_words_new();
    bool caches = false;
    for (int step = 0; step < tokenizer->parts.pre_tokenizer_count; step++) {
        stage *self = &encoder->stages[step];
        *self = (stage){{take_pieces}, encoder, step + 1};
        if (caches || !makes_words(self, &tokenizer->parts, step)) continue;
        self->sink.take = take_words;
        caches = true;
    }
    return encoder;
}

void lm_encoder_free(lm_encoder *encoder) {
    if (!encoder) return;
    for (int step = 0; step < LM_MAX_PRE_TOKENIZERS; step++) {
        free(encoder->stages[step].sink.altered.data);
        lm_search_free(&encoder->stages[step].sink.search);
    }
    for (int i = 0; i < LM_COUNT_OF(encoder->model_scratch.arrays); i++)
        free(encoder->model_scratch.arrays[i].items);
    lm_normalizing_free(&encoder->normalizing);
    free(encoder->long_words);
    free(encoder);
}

typedef void segment_encoder(lm_encoder *encoder, lm_span segment, bool opens_document);

static void split_at_tokens(lm_encoder *encoder, const lm_token_finder *finder, segment_encoder *encode_segment,
                            lm_span text, bool opens_document) {
    lm_token_walk walk = {&encoder->tokenizer->added, finder, text, encoder->skips_specials};
    for (int32_t id = 0; id >= 0;) {
        int64_t at = walk.end;
        id = lm_next_added_token(&walk);
        if (walk.start > at) encode_segment(encoder, lm_span_part(text, at, walk.start), opens_document && at == 0);
        if (id >= 0) lm_ids_push(encoder->out, id);
    }
}

static void encode_normalized(lm_encoder *encoder, lm_span segment, bool opens_document) {
    run_from(encoder, 0, segment, opens_document);
}

static void encode_raw(lm_encoder *encoder, lm_span segment, bool opens_document) {
    const lm_tokenizer *tokenizer = encoder->tokenizer;
    lm_span normalized = lm_normalize(&encoder->normalizing, &tokenizer->parts, segment);
    split_at_tokens(encoder, &tokenizer->added.in_normalized, encode_normalized, normalized,
                    opens_document && encoder->normalizing.keeps_opening);
}

static void append_ids(lm_ids *out, const lm_ids *ids) {
    for (int64_t i = 0; i < ids->count; i++)
        lm_ids_push(out, ids->data[i]);
}

static bool take_flag(bool *flag) {
    bool was_set = *flag;
    *flag = false;
    return was_set;
}

static lm_status take_failure(lm_encoder *encoder, lm_error *err) {
    bool gave_up = take_flag(&encoder->normalizing.search.gave_up);
    for (int step = 0; step < encoder->tokenizer->parts.pre_tokenizer_count; step++)
        gave_up |= take_flag(&encoder->stages[step].sink.search.gave_up);
    bool overgrown = take_flag(&encoder->normalizing.overgrown), met_huge_word = take_flag(&encoder->met_huge_word);
    if (take_flag(&encoder->model_scratch.lacks_unknown))
        return lm_refuse(err,
                         "the tokenizer has no token for a character of this text, and no unknown token; give it one");
    if (overgrown) return lm_refuse(err, LM_OVERGROWN "; mend its normalizer");
    if (met_huge_word) return lm_refuse(err, "a word is longer than the limit of 512 MiB; split the document");
    return gave_up ? lm_refuse(err, LM_MATCHER_GAVE_UP "; split the document") : LM_OK;
}

static lm_status encode(lm_ids *out, lm_encoder *encoder, lm_span text, bool with_suffix, lm_error *err) {
    const lm_tokenizer *tokenizer = encoder->tokenizer;
    int64_t before = out->count;
    encoder->out = out;
    append_ids(out, &tokenizer->parts.prefix);
    split_at_tokens(encoder, &tokenizer->added.in_raw, encode_raw, text, true);
    if (with_suffix) append_ids(out, &tokenizer->parts.suffix);
    if (!has_failed(encoder)) return LM_OK;
    out->count = before;
    return take_failure(encoder, err);
}

lm_status lm_encode(lm_ids *out, lm_encoder *encoder, lm_span text, lm_error *err) {
    return encode(out, encoder, text, !encoder->tokenizer->is_export, err);
}

lm_status lm_encode_document(lm_ids *out, lm_encoder *encoder, lm_span text, int32_t end_id, lm_error *err) {
    int64_t before = out->count;
    LM_TRY(encode(out, encoder, text, true, err));
    if (out->count == before || out->data[out->count - 1] != end_id) lm_ids_push(out, end_id);
    return LM_OK;
}

lm_status lm_encode_prompt(lm_ids *out, lm_encoder *encoder, lm_span text, lm_error *err) {
    int64_t first = out->count, added = encoder->tokenizer->parts.prefix.count;
    LM_TRY(encode(out, encoder, text, false, err));
    /* Chat templates spell the start token out. */
    if (added == 0 || out->count - first < 2 * added) return LM_OK;
    int32_t *ids = out->data + first;
    if (memcmp(ids, ids + added, (size_t)added * sizeof *ids) != 0) return LM_OK;
    out->count -= added;
    memmove(ids, ids + added, (size_t)(out->count - first) * sizeof *ids);
    return LM_OK;
}
