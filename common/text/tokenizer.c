/* text -> raw added tokens -> normalizers -> normalized added tokens -> pre-tokenizers -> model -> template */
#include "common/text/tokenizer.h"

#include <stdlib.h>

#include "common/text/added_tokens.h"
#include "common/text/word_cache.h"

enum { MAX_WAITING_WORDS = 64 };

struct lm_tokenizer {
    lm_components parts;
    lm_added_tokens raw_tokens, normalized_tokens;
};

/* Receives the pieces of one pre-tokenizer. */
typedef struct {
    lm_piece_sink sink;
    lm_encoder *encoder;
    int next_step;
} stage;

struct lm_encoder {
    const lm_tokenizer *tokenizer;
    lm_ids *out;
    lm_text normalized[2];
    stage stages[LM_MAX_STEPS];
    lm_model_scratch model_scratch;
    void *cache_memory;
    lm_word_cache *cache; /* aligned, inside cache_memory */
    lm_word_key waiting[MAX_WAITING_WORDS];
    int waiting_count;
};

lm_status lm_tokenizer_load(lm_tokenizer **tokenizer, const lm_tokenizer_files *files, const char *path,
                            lm_error *err) {
    json_t *root;
    *tokenizer = NULL;
    LM_TRY(lm_tokenizer_json_parse(&root, files->json, files->json_bytes, path, err));
    lm_tokenizer *made = lm_alloc(1, sizeof *made);
    lm_status status = lm_components_load(&made->parts, root, files->vocab_size, err);
    if (!status) status = lm_added_tokens_load(&made->raw_tokens, root, &made->parts, false, err);
    if (!status) status = lm_added_tokens_load(&made->normalized_tokens, root, &made->parts, true, err);
    json_decref(root);
    if (status) {
        lm_tokenizer_free(made);
        return lm_refuse(err, "%s: %s", path, err->message);
    }
    *tokenizer = made;
    return LM_OK;
}

void lm_tokenizer_free(lm_tokenizer *tokenizer) {
    if (!tokenizer) return;
    lm_added_tokens_free(&tokenizer->raw_tokens);
    lm_added_tokens_free(&tokenizer->normalized_tokens);
    lm_components_free(&tokenizer->parts);
    free(tokenizer);
}

/* Sends `text` through the pre-tokenizers from `step` on, and their pieces through the model. */
static void run_from(lm_encoder *encoder, int step, lm_span text, bool opens_document) {
    const lm_components *parts = &encoder->tokenizer->parts;
    if (step < parts->pre_tokenizer_count)
        parts->pre_tokenizers[step].is->split(&encoder->stages[step].sink, parts->pre_tokenizers[step].state, text,
                                              opens_document);
    else
        parts->model->encode(encoder->out, &encoder->model_scratch, parts->model_state, text);
}

static void take_piece(lm_piece_sink *sink, lm_span piece) {
    const stage *self = (const stage *)sink;
    run_from(self->encoder, self->next_step, piece, false);
}

/* Appends the ids of the waiting words. */
static void flush_words(lm_encoder *encoder) {
    for (int i = 0; i < encoder->waiting_count; i++) {
        lm_word_key key = encoder->waiting[i];
        lm_cached_word *slot = lm_word_cache_slot(encoder->cache, key);
        if (lm_word_cache_get(encoder->out, slot, key)) continue;
        uint8_t bytes[sizeof key + LM_TEXT_SLACK] = {0};
        int64_t first = encoder->out->count;
        run_from(encoder, 1, lm_word_of_key(bytes, key), false);
        lm_word_cache_put(slot, key, encoder->out, first);
    }
    encoder->waiting_count = 0;
}

/* The first pre-tokenizer's pieces are the words that are cached, so a hit saves all later steps.
 * Words wait in a short queue while their slots come from memory together. */
static void take_word(lm_piece_sink *sink, lm_span word) {
    lm_encoder *encoder = ((const stage *)sink)->encoder;
    if (word.bytes > LM_CACHED_WORD_BYTES) {
        flush_words(encoder);
        take_piece(sink, word);
        return;
    }
    lm_word_key key = lm_word_key_of(word);
    __builtin_prefetch(lm_word_cache_slot(encoder->cache, key));
    encoder->waiting[encoder->waiting_count++] = key;
    if (encoder->waiting_count == MAX_WAITING_WORDS) flush_words(encoder);
}

lm_encoder *lm_encoder_new(const lm_tokenizer *tokenizer, lm_special_spellings specials) {
    (void)specials;
    const size_t alignment = _Alignof(lm_word_cache);
    lm_encoder *encoder = lm_alloc(1, sizeof *encoder);
    encoder->tokenizer = tokenizer;
    encoder->cache_memory = lm_alloc(1, sizeof *encoder->cache + alignment);
    encoder->cache = (void *)((char *)encoder->cache_memory + -(uintptr_t)encoder->cache_memory % alignment);
    for (int step = 0; step < LM_MAX_STEPS; step++)
        encoder->stages[step] = (stage){{step == 0 ? take_word : take_piece}, encoder, step + 1};
    return encoder;
}

void lm_encoder_free(lm_encoder *encoder) {
    if (!encoder) return;
    for (int step = 0; step < LM_MAX_STEPS; step++)
        free(encoder->stages[step].sink.scratch.data);
    free(encoder->normalized[0].data);
    free(encoder->normalized[1].data);
    free(encoder->model_scratch.items);
    free(encoder->cache_memory);
    free(encoder);
}

typedef void segment_encoder(lm_encoder *encoder, lm_span segment, bool opens_document);

static void split_at_tokens(lm_encoder *encoder, const lm_added_tokens *added, segment_encoder *encode_segment,
                            lm_span text, bool opens_document) {
    for (int64_t at = 0; at < text.bytes;) {
        lm_added_match match = lm_added_tokens_find(added, text, at);
        if (match.start > at) encode_segment(encoder, lm_span_part(text, at, match.start), opens_document && at == 0);
        if (match.id >= 0) lm_ids_push(encoder->out, match.id);
        at = match.end;
    }
}

static void encode_normalized(lm_encoder *encoder, lm_span segment, bool opens_document) {
    run_from(encoder, 0, segment, opens_document);
    flush_words(encoder);
}

static void encode_raw(lm_encoder *encoder, lm_span segment, bool opens_document) {
    const lm_tokenizer *tokenizer = encoder->tokenizer;
    lm_span normalized = lm_components_normalize(&tokenizer->parts, encoder->normalized, segment);
    split_at_tokens(encoder, &tokenizer->normalized_tokens, encode_normalized, normalized, opens_document);
}

static void append_ids(lm_ids *out, const lm_ids *ids) {
    for (int64_t i = 0; i < ids->count; i++)
        lm_ids_push(out, ids->data[i]);
}

lm_status lm_encode(lm_ids *out, lm_encoder *encoder, lm_span text, lm_error *err) {
    (void)err;
    const lm_tokenizer *tokenizer = encoder->tokenizer;
    encoder->out = out;
    append_ids(out, &tokenizer->parts.prefix);
    split_at_tokens(encoder, &tokenizer->raw_tokens, encode_raw, text, true);
    append_ids(out, &tokenizer->parts.suffix);
    return LM_OK;
}
