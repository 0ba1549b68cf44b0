#include "common/text/added_tokens.h"

#include <stdlib.h>

#include "common/text/unicode/properties.h"
#include "common/text/unicode/utf8.h"

enum { MAX_TOKEN_BYTES = 1024 }; /* It bounds the work for each byte of text. */

/* As in the library, a token replaces an earlier one with its id. */
static lm_status read_token(lm_added_tokens *added, const json_t *list, const lm_components *parts,
                            lm_normalizing *memory, lm_error *err) {
    json_t *json = json_array_get(list, (size_t)added->count);
    const lm_span content = lm_json_span(json_object_get(json, "content"));
    lm_span text = content;
    if (text.bytes == 0) return lm_refuse(err, "its content " LM_DAMAGED);
    lm_added_token token = {.id = lm_tokenizer_json_id(json_object_get(json, "id")),
                            .is_special = lm_json_is_on(json, "special"),
                            .is_normalized = lm_json_is_on(json, "normalized"),
                            .strips_left = lm_json_is_on(json, "lstrip"),
                            .strips_right = lm_json_is_on(json, "rstrip"),
                            .stands_alone = lm_json_is_on(json, "single_word")};
    if (token.is_normalized && text.bytes <= MAX_TOKEN_BYTES) text = lm_normalize(memory, parts, text);
    if (text.bytes > MAX_TOKEN_BYTES)
        return lm_refuse(err, "a token of more than %d bytes " LM_UNSUPPORTED, MAX_TOKEN_BYTES);
    if (text.bytes == 0 || memory->search.gave_up)
        return lm_refuse(err, "a token of which the normalizer leaves nothing " LM_UNSUPPORTED);
    lm_text_append_span(&token.spelling, text);
    token.is_skippable = token.is_special && lm_spans_equal(text, content);
    added->positions[token.id] = (int32_t)added->count;
    added->tokens[added->count++] = token;
    return LM_OK;
}

static bool build_finder(lm_token_finder *finder, lm_added_tokens *added, bool normalized) {
    lm_trie_key *keys = lm_alloc(added->count, sizeof *keys);
    int64_t count = 0;
    finder->opens_pair = lm_alloc(LM_BYTE_VALUES, LM_BYTE_VALUES);
    for (int32_t i = 0; i < added->count; i++) {
        if (added->tokens[i].is_normalized != normalized || added->positions[added->tokens[i].id] != i) continue;
        lm_span text = lm_text_span(&added->tokens[i].spelling);
        keys[count++] = (lm_trie_key){text, i};
        for (int second = 0; second < LM_BYTE_VALUES; second++)
            finder->opens_pair[second << 8 | text.data[0]] |= text.bytes == 1 || text.data[1] == second;
    }
    bool fits = lm_trie_build(&finder->spellings, keys, count);
    free(keys);
    for (int byte = 0; fits && byte < LM_BYTE_VALUES; byte++) {
        if (lm_trie_step(&finder->spellings, 0, (uint8_t)byte) < 0) continue;
        finder->opening = (uint8_t)byte;
        finder->opening_count++;
    }
    return fits;
}

lm_status lm_added_tokens_load(lm_added_tokens *added, const json_t *list, const lm_components *parts, lm_error *err) {
    int64_t total = (int64_t)json_array_size(list), size = parts->vocabulary.size;
    added->tokens = lm_alloc(total, sizeof *added->tokens);
    added->positions = lm_alloc_table((size_t)size * sizeof *added->positions, 0xff);
    lm_normalizing memory = {0};
    lm_status status = LM_OK;
    while (!status && added->count < total)
        status = read_token(added, list, parts, &memory, err);
    lm_normalizing_free(&memory);
    if (status) return lm_refuse(err, "added_tokens[%d]: %s", (int)added->count, err->message);
    if (build_finder(&added->in_raw, added, false) && build_finder(&added->in_normalized, added, true)) return LM_OK;
    return lm_refuse(err, "added_tokens: a list with more than %d different prefixes " LM_UNSUPPORTED,
                     LM_MAX_TRIE_NODES);
}

static void free_finder(lm_token_finder *finder) {
    lm_trie_free(&finder->spellings);
    free(finder->opens_pair);
}

void lm_added_tokens_free(lm_added_tokens *added) {
    for (int64_t i = 0; i < added->count; i++)
        free(added->tokens[i].spelling.data);
    free(added->tokens);
    free(added->positions);
    free_finder(&added->in_raw);
    free_finder(&added->in_normalized);
}

/* Most tokenizers' added tokens all open with '<', and memchr then does the search. */
static int64_t next_opening(const lm_token_finder *finder, lm_span text, int64_t at) {
    if (finder->opening_count == 0) return text.bytes;
    if (finder->opening_count == 1 && finder->opening != ' ') {
        const uint8_t *found = memchr(text.data + at, finder->opening, (size_t)(text.bytes - at));
        return found ? found - text.data : text.bytes;
    }
    while (at + 1 < text.bytes && !finder->opens_pair[text.data[at + 1] << 8 | text.data[at]])
        at++;
    return at;
}

static bool is_word_character(lm_span text, int64_t at) {
    return at < text.bytes && (lm_character_properties()[lm_utf8_decode(text.data + at)] & LM_IS_WORD);
}

static bool touches_word(lm_span text, int64_t start, int64_t end) {
    return (start > 0 && is_word_character(text, lm_utf8_previous(text, start))) || is_word_character(text, end);
}

/* As in the library, the search goes on after the spelling: also of a token that does not count, and inside the
 * whitespace that one has swallowed. */
int32_t lm_next_added_token(lm_token_walk *walk) {
    lm_span text = walk->text;
    for (int64_t at; (at = next_opening(walk->finder, text, walk->searched)) < text.bytes;) {
        int64_t bytes;
        int32_t position = lm_trie_longest(&walk->finder->spellings, lm_span_part(text, at, text.bytes), &bytes);
        walk->searched = at + (position < 0 ? 1 : bytes);
        if (position < 0) continue;
        const lm_added_token *token = &walk->added->tokens[position];
        if (token->is_special && walk->skips_specials) continue;
        if (token->stands_alone && touches_word(text, at, at + bytes)) continue;
        int64_t taken = walk->end, end = at + bytes;
        walk->start = at;
        if (token->strips_left)
            walk->start = taken + (at > taken ? lm_whitespace_start(lm_span_part(text, taken, at), at - taken) : 0);
        walk->end = token->strips_right ? lm_whitespace_end(text, end > taken ? end : taken) : end;
        if (walk->start < walk->end) return token->id;
    }
    walk->start = walk->end = text.bytes;
    return -1;
}
