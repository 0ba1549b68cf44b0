/* Components are the parts of a tokenizer.json that turn text into ids. Each kind is a table of functions and a row in
 * components.c. `load` makes the read-only state that all threads share; after a failure `release` still gets what was
 * made. All text is valid UTF-8. From the pre-tokenizers on, it has LM_TEXT_SLACK after it. */
#pragma once

#include "common/text/settings.h"
#include "common/text/vocabulary.h"

typedef struct {
    const char *type;
    lm_status (*load)(void **state, json_t *json, lm_error *err); /* It is NULL if there is no state. */
    void (*release)(void *state);
} lm_component_kind;

typedef struct {
    lm_component_kind kind;
    /* This appends the result to `out`, and `text` is not empty. It returns false if what it appends no longer stems
     * from the first character on, which Metaspace's scheme "first" depends on. */
    bool (*apply)(lm_text *out, lm_search *search, const void *state, lm_span text);
} lm_normalizer_kind;

enum { LM_PIECES_AT_ONCE = 128 };

/* A sink takes a pre-tokenizer's pieces, none of them empty, and holds its working memory. Pieces are taken many at
 * once, so `altered` must be complete before the first piece of it is put. */
typedef struct lm_piece_sink {
    void (*take)(struct lm_piece_sink *sink); /* It sets `count` to 0. */
    int count;
    lm_span pieces[LM_PIECES_AT_ONCE];
    lm_text altered;
    lm_search search;
} lm_piece_sink;

/* This returns where the next `count` pieces can be written. */
static inline lm_span *lm_piece_reserve(lm_piece_sink *sink, int count) {
    if (sink->count + count > LM_PIECES_AT_ONCE) sink->take(sink);
    return &sink->pieces[sink->count];
}

static inline void lm_put_piece(lm_piece_sink *sink, lm_span text, int64_t start, int64_t end) {
    *lm_piece_reserve(sink, 1) = lm_span_part(text, start, end);
    sink->count++;
}

typedef struct {
    lm_component_kind kind;
    void (*split)(lm_piece_sink *sink, const void *state, lm_span text, bool opens_document); /* `text` is not empty. */
} lm_pre_tokenizer_kind;

/* This is one thread's working memory for a model. It starts zeroed, and the owner frees the `items`. */
typedef struct {
    struct {
        void *items;
        int64_t capacity; /* The capacity is in bytes. */
    } arrays[4];
    bool lacks_unknown; /* The model met a character that it has no token for, and no unknown token. It stays set. */
} lm_model_scratch;

/* What the array held stays. */
static inline void *lm_scratch_array(lm_model_scratch *scratch, int which, int64_t count, size_t item_bytes) {
    int64_t bytes = count * (int64_t)item_bytes;
    if (bytes > scratch->arrays[which].capacity)
        scratch->arrays[which].items =
            lm_grow(scratch->arrays[which].items, &scratch->arrays[which].capacity, bytes, 1);
    return scratch->arrays[which].items;
}

enum { LM_MAX_WORD_BYTES = 512 << 20 }; /* The limit lets a model count its symbols in 32 bits. */

typedef struct {
    const char *type;
    lm_status (*load)(void **state, json_t *json, const lm_vocabulary *vocabulary, lm_error *err);
    void (*release)(void *state);
    void (*encode)(lm_ids *out, lm_model_scratch *scratch, const void *state, lm_span word); /* It appends to `out`. */
} lm_text_model_kind;

extern const lm_normalizer_kind lm_precompiled, lm_nfc, lm_nfd, lm_nfkc, lm_nfkd, lm_lowercase, lm_strip_accents,
    lm_nmt, lm_prepend, lm_strip, lm_replace;
extern const lm_pre_tokenizer_kind lm_whitespace_split, lm_metaspace, lm_byte_level, lm_split, lm_digits,
    lm_punctuation, lm_whitespace, lm_delimiter_split;
extern const lm_text_model_kind lm_unigram, lm_bpe;

/* No file names these two steps. The first is ByteLevel's second half: it writes each byte as a visible character. The
 * second cuts where a BPE, whose state it is given, never merges. */
extern const lm_pre_tokenizer_kind lm_spell_bytes, lm_cut_between_merges;

/* This makes a BPE take words as plain bytes, which replaces a last lm_spell_bytes. */
void lm_bpe_take_bytes(void *state);
/* This prepares a BPE for lm_cut_between_merges. It returns false if no cut is safe. */
bool lm_bpe_find_cuts(void *state);

enum { LM_MAX_PRE_TOKENIZERS = LM_MAX_STEPS + 2 };

/* The components start zeroed. */
typedef struct {
    lm_vocabulary vocabulary;
    struct {
        const lm_normalizer_kind *is;
        void *state;
    } normalizers[LM_MAX_STEPS];
    struct {
        const lm_pre_tokenizer_kind *is;
        void *state;
    } pre_tokenizers[LM_MAX_PRE_TOKENIZERS];
    int normalizer_count, pre_tokenizer_count;
    const lm_text_model_kind *model;
    void *model_state;
    lm_ids prefix, suffix; /* The post-processor puts these round a document. */
} lm_components;

/* The message starts with the section. */
LM_CHECKED lm_status lm_components_load(lm_components *parts, json_t *root, int64_t vocab_size, lm_error *err);
void lm_components_free(lm_components *parts);

/* This is one thread's working memory for the normalizers. It starts zeroed. */
typedef struct {
    lm_text buffers[2];
    lm_search search;
    bool keeps_opening; /* The last text still stems from its first character on. */
    bool overgrown;     /* A text was dropped for growing too long. It stays set. */
} lm_normalizing;

/* The result lies in `memory`, and has slack; `text` needs none. */
lm_span lm_normalize(lm_normalizing *memory, const lm_components *parts, lm_span text);
void lm_normalizing_free(lm_normalizing *memory);
