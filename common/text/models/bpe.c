/* In BPE a word's characters, or its bytes, become symbols, and merges.c joins them. */
#include <stdlib.h>

#include "common/formats/byte_tokenizer.h"
#include "common/text/models/merges.h"
#include "common/text/unicode/utf8.h"

enum { SYMBOLS = 0 };

typedef struct {
    const lm_vocabulary *vocabulary;
    lm_merges merges;
    int32_t ids_of_bytes[LM_BYTE_VALUES]; /* These are the ids of the symbols that are one byte of a word, or -1. */
    int32_t unknown_id;
    bool takes_bytes, falls_back_to_bytes, names_unknown, fuses_unknown, prefers_whole_words;
    bool merges_stand_ins; /* Some merge joins a token that stands for other text than its spelling. */
    bool are_joined[LM_BYTE_VALUES][LM_BYTE_VALUES]; /* These two bytes of a word must stay together. */
} bpe;

/* `unit` has no token. As in the library, byte tokens overtake an unknown token that is still waiting. */
static int32_t *append_unknown(int32_t *symbols, bool *waits, lm_model_scratch *scratch, const bpe *model,
                               lm_span unit) {
    uint8_t buffer[2];
    if (model->takes_bytes) unit = lm_bytes_spelt(buffer, unit);
    if (model->falls_back_to_bytes && lm_vocabulary_has_bytes(model->vocabulary, unit)) {
        for (int64_t i = 0; i < unit.bytes; i++)
            *symbols++ = model->vocabulary->byte_ids[unit.data[i]];
    } else if (model->unknown_id >= 0) {
        if (*waits && !model->fuses_unknown) *symbols++ = model->unknown_id;
        *waits = true;
    } else {
        scratch->lacks_unknown |= model->names_unknown; /* Without an unk_token the character is dropped. */
    }
    return symbols;
}

static int32_t find_symbols(int32_t *symbols, lm_model_scratch *scratch, const bpe *model, lm_span word) {
    int32_t *next = symbols;
    bool unknown_waits = false;
    for (int64_t at = 0; at < word.bytes;) {
        lm_span unit = {word.data + at, model->takes_bytes ? 1 : lm_utf8_length(word.data[at])};
        int32_t id = unit.bytes == 1 ? model->ids_of_bytes[unit.data[0]] : lm_vocabulary_find(model->vocabulary, unit);
        at += unit.bytes;
        if (id < 0) {
            next = append_unknown(next, &unknown_waits, scratch, model, unit);
            continue;
        }
        if (unknown_waits) *next++ = model->unknown_id;
        unknown_waits = false;
        *next++ = id;
    }
    if (unknown_waits) *next++ = model->unknown_id;
    return (int32_t)(next - symbols);
}

static void encode(lm_ids *out, lm_model_scratch *scratch, const void *state, lm_span word) {
    const bpe *model = state;
    int64_t most = model->takes_bytes && model->falls_back_to_bytes ? 2 * word.bytes : word.bytes;
    int32_t *symbols = lm_scratch_array(scratch, SYMBOLS, most, sizeof *symbols);
    if (model->prefers_whole_words && word.bytes <= model->vocabulary->longest_bytes) {
        lm_span spelling = model->takes_bytes ? lm_bytes_spelt((uint8_t *)symbols, word) : word;
        int32_t id = lm_vocabulary_find(model->vocabulary, spelling);
        if (id >= 0) {
            lm_ids_push(out, id);
            return;
        }
    }
    lm_merge(out, scratch, &model->merges, symbols, find_symbols(symbols, scratch, model, word));
}

/* A merge is ["a", "b"], or "a b" in older files. */
static bool read_pair(lm_span pair[2], const json_t *merge) {
    if (json_is_array(merge)) {
        pair[0] = lm_json_span(json_array_get(merge, 0));
        pair[1] = lm_json_span(json_array_get(merge, 1));
        return json_array_size(merge) == 2 && pair[0].bytes > 0 && pair[1].bytes > 0;
    }
    lm_span line = lm_json_span(merge);
    const uint8_t *space = memchr(line.data, ' ', (size_t)line.bytes);
    if (!space) return false;
    pair[0] = lm_span_part(line, 0, space - line.data);
    pair[1] = lm_span_part(line, pair[0].bytes + 1, line.bytes);
    return pair[0].bytes > 0 && pair[1].bytes > 0 && !memchr(pair[1].data, ' ', (size_t)pair[1].bytes);
}

static bool is_stand_in(const bpe *model, lm_span spelling, int32_t id) {
    return id == model->unknown_id || lm_span_starts_with(spelling, lm_span_of("<0x"));
}

static bool add_merge(bpe *model, lm_text *joined, const json_t *merge) {
    lm_span pair[2];
    if (!read_pair(pair, merge)) return false;
    joined->bytes = 0;
    lm_text_append_span(joined, pair[0]);
    lm_text_append_span(joined, pair[1]);
    int32_t left = lm_vocabulary_find(model->vocabulary, pair[0]),
            right = lm_vocabulary_find(model->vocabulary, pair[1]);
    int32_t merged = lm_vocabulary_find(model->vocabulary, lm_text_span(joined));
    if (left < 0 || right < 0 || merged < 0) return false;
    lm_merges_add(&model->merges, left, right, merged);
    model->are_joined[pair[0].data[pair[0].bytes - 1]][pair[1].data[0]] = true;
    model->merges_stand_ins |= is_stand_in(model, pair[0], left) || is_stand_in(model, pair[1], right);
    return true;
}

static lm_status read_merges(bpe *model, const json_t *list, lm_error *err) {
    if (!json_is_array(list)) return lm_refuse(err, "merges " LM_DAMAGED);
    if (json_array_size(list) > LM_MAX_MERGES)
        return lm_refuse(err, "BPE with more than %d merges " LM_UNSUPPORTED, LM_MAX_MERGES);
    lm_merges_reserve(&model->merges, (int64_t)json_array_size(list));
    lm_text joined = {0};
    lm_status status = LM_OK;
    for (size_t i = 0; i < json_array_size(list) && !status; i++) {
        json_t *merge = json_array_get(list, i);
        if (!lm_span_starts_with(lm_json_span(merge), lm_span_of("#version")) && !add_merge(model, &joined, merge))
            status = lm_refuse(err, "merges[%zu] does not join two tokens into a third, so it " LM_DAMAGED, i);
    }
    free(joined.data);
    return status;
}

static void find_ids_of_bytes(bpe *model) {
    for (int value = 0; value < LM_BYTE_VALUES; value++) {
        uint8_t byte = (uint8_t)value, buffer[2];
        lm_span unit = {&byte, 1};
        model->ids_of_bytes[value] =
            lm_vocabulary_find(model->vocabulary, model->takes_bytes ? lm_bytes_spelt(buffer, unit) : unit);
    }
}

void lm_bpe_take_bytes(void *state) {
    bpe *model = state;
    model->takes_bytes = true;
    find_ids_of_bytes(model);
}

/* Bytes stay together if a merge joins them, if they are of one character, or if they are of two characters that may
 * both be unknown, which can fuse. */
bool lm_bpe_find_cuts(void *state) {
    bpe *model = state;
    bool knows_all = model->falls_back_to_bytes;
    for (int byte = 0; byte < LM_BYTE_VALUES; byte++)
        knows_all &= model->vocabulary->byte_ids[byte] >= 0;
    /* The symbols on a dropped character's two sides meet. */
    bool drops_characters = !knows_all && model->unknown_id < 0;
    for (int left = 0; left < LM_BYTE_VALUES; left++)
        for (int right = 0; right < LM_BYTE_VALUES; right++)
            model->are_joined[left][right] |=
                lm_utf8_continues((uint8_t)right) ||
                (!knows_all && model->ids_of_bytes[left] < 0 && model->ids_of_bytes[right] < 0);
    return !drops_characters && !model->merges_stand_ins && !model->prefers_whole_words;
}

static lm_status load(void **state, json_t *json, const lm_vocabulary *vocabulary, lm_error *err) {
    static const char *const refused[] = {"continuing_subword_prefix", "end_of_word_suffix", "dropout"};
    for (int i = 0; i < LM_COUNT_OF(refused); i++) {
        json_t *value = json_object_get(json, refused[i]);
        if (json_string_length(value) > 0 || json_number_value(value) != 0)
            return lm_refuse(err, "BPE with %s " LM_UNSUPPORTED, refused[i]);
    }
    json_t *unknown = json_object_get(json, "unk_token");
    bpe *model = *state = lm_alloc(1, sizeof *model);
    *model = (bpe){.vocabulary = vocabulary,
                   .unknown_id = json_is_string(unknown) ? lm_vocabulary_find(vocabulary, lm_json_span(unknown)) : -1,
                   .falls_back_to_bytes = lm_json_is_on(json, "byte_fallback"),
                   .names_unknown = json_is_string(unknown),
                   .fuses_unknown = lm_json_is_on(json, "fuse_unk"),
                   .prefers_whole_words = lm_json_is_on(json, "ignore_merges")};
    find_ids_of_bytes(model);
    return read_merges(model, json_object_get(json, "merges"), err);
}

static void release(void *state) {
    lm_merges_free(&((bpe *)state)->merges);
    free(state);
}

const lm_text_model_kind lm_bpe = {"BPE", load, release, encode};

/* Llama 2 and Mistral give the model a whole document as one word. */
static void cut_between_merges(lm_piece_sink *sink, const void *state, lm_span text, bool opens_document) {
    (void)opens_document;
    enum { BLOCK = 64 };
    const bpe *model = state;
    int64_t start = 0;
    for (int64_t block = 1; block < text.bytes; block += BLOCK) {
        uint64_t joined = UINT64_MAX;
        for (int64_t at = (block + BLOCK < text.bytes ? block + BLOCK : text.bytes) - 1; at >= block; at--)
            joined = 2 * joined + model->are_joined[text.data[at - 1]][text.data[at]];
        for (uint64_t cuts = ~joined; cuts; cuts &= cuts - 1) {
            int64_t end = block + __builtin_ctzll(cuts);
            lm_put_piece(sink, text, start, end);
            start = end;
        }
    }
    lm_put_piece(sink, text, start, text.bytes);
}

const lm_pre_tokenizer_kind lm_cut_between_merges = {{"BPE"}, cut_between_merges};
