#include "common/text/tokenizer.h"

#include <malloc.h>
#include <stdlib.h>

#include "common/formats/dataset_index.h"
#include "common/text/loaded.h"

/* Gemma's tree is 200 MB of small blocks, which glibc would keep although no other thread can use them. */
static void release_tree(json_t *root) {
    json_decref(root);
    malloc_trim(0);
}

static lm_status load(lm_tokenizer **tokenizer, json_t *root, const lm_tokenizer_files *files, int64_t vocab_size,
                      const char *path, lm_error *err) {
    lm_tokenizer *made = lm_alloc(1, sizeof *made);
    made->splits_special_tokens = files->splits_special_tokens;
    made->is_export = files->is_export;
    lm_status status = lm_components_load(&made->parts, root, vocab_size, err);
    if (!status) status = lm_added_tokens_load(&made->added, json_object_get(root, "added_tokens"), &made->parts, err);
    if (status) {
        lm_tokenizer_free(made);
        return lm_refuse(err, "%s: %s", path, err->message);
    }
    if (lm_decoder_load(&made->decoder, json_object_get(root, "decoder"), &made->why_no_decoder))
        lm_error_set(&made->why_no_decoder, "%s: decoder: %s", path, made->why_no_decoder.message);
    made->cache = lm_word_cache_new(&made->cache_memory);
    *tokenizer = made;
    return LM_OK;
}

lm_status lm_tokenizer_load(lm_tokenizer **tokenizer, const lm_tokenizer_files *files, const char *path,
                            lm_error *err) {
    json_t *root;
    int64_t vocab_size;
    *tokenizer = NULL;
    LM_TRY(lm_tokenizer_json_parse(&root, files->json, files->json_bytes, path, err));
    lm_tokenizer_json_settle_added(root);
    lm_status status = lm_tokenizer_json_vocab_size(&vocab_size, root, path, err);
    if (!status) status = load(tokenizer, root, files, vocab_size, path, err);
    release_tree(root);
    return status;
}

static lm_status open_from_index(lm_tokenizer **tokenizer, lm_tokenizer_files *files, const char *path,
                                 const char *eos_token, lm_error *err) {
    LM_TRY(lm_index_tokenizer_load(files, path, eos_token, err));
    lm_status status = lm_tokenizer_load(tokenizer, files, path, err);
    if (status) lm_tokenizer_files_free(files);
    return status;
}

lm_status lm_tokenizer_open(lm_tokenizer **tokenizer, lm_tokenizer_files *files, const char *path,
                            const char *eos_token, lm_error *err) {
    json_t *root;
    *tokenizer = NULL;
    if (lm_ends_with(path, ".h5")) return open_from_index(tokenizer, files, path, eos_token, err);
    lm_status status = lm_tokenizer_files_parse(files, &root, path, eos_token, err);
    if (!status) status = load(tokenizer, root, files, files->vocab_size, path, err);
    if (status) lm_tokenizer_files_free(files);
    release_tree(root);
    return status;
}

void lm_tokenizer_free(lm_tokenizer *tokenizer) {
    if (!tokenizer) return;
    free(tokenizer->cache_memory);
    lm_decoder_free(tokenizer->decoder);
    lm_added_tokens_free(&tokenizer->added);
    lm_components_free(&tokenizer->parts);
    free(tokenizer);
}

static const lm_added_token *added_token(const lm_tokenizer *tokenizer, int32_t id) {
    int32_t position = tokenizer->added.positions[id];
    return position < 0 ? NULL : &tokenizer->added.tokens[position];
}

lm_span lm_token_spelling(const lm_tokenizer *tokenizer, int32_t id) {
    if (id < 0 || id >= tokenizer->parts.vocabulary.size) return (lm_span){0};
    const lm_added_token *added = added_token(tokenizer, id);
    return added ? (lm_span){added->spelling.data, added->spelling.bytes} : tokenizer->parts.vocabulary.spellings[id];
}

/* The library goes by the text. Its Unigram trainer lists <unk> twice if the corpus has it, and only the last is added.
 */
static bool is_skippable(const lm_tokenizer *tokenizer, int32_t id, lm_span spelling) {
    const lm_added_token *added = added_token(tokenizer, id);
    if (!added) added = added_token(tokenizer, lm_vocabulary_find(&tokenizer->parts.vocabulary, spelling));
    return added && added->is_skippable;
}

static lm_status list_spellings(lm_text_list *texts, const lm_tokenizer *tokenizer, const int32_t *ids, int64_t count,
                                bool skips_specials, lm_error *err) {
    for (int64_t i = 0; i < count; i++) {
        lm_span spelling = lm_token_spelling(tokenizer, ids[i]);
        if (!spelling.data)
            return lm_refuse(err, "the tokenizer has no token with the id %d; use the tokenizer that made these ids",
                             ids[i]);
        if (skips_specials && is_skippable(tokenizer, ids[i], spelling)) continue;
        lm_text_append_span(&texts->joined, spelling);
        lm_text_list_close(texts);
    }
    return LM_OK;
}

lm_status lm_decode(lm_text *out, const lm_tokenizer *tokenizer, const int32_t *ids, int64_t count, bool skips_specials,
                    lm_error *err) {
    if (!tokenizer->decoder) return lm_refuse(err, "%s", tokenizer->why_no_decoder.message);
    lm_text_list texts = {0};
    lm_status status = list_spellings(&texts, tokenizer, ids, count, skips_specials, err);
    if (!status) status = lm_decoder_run(&texts, tokenizer->decoder, err);
    if (!status) lm_text_append_span(out, lm_text_span(&texts.joined));
    lm_text_list_free(&texts);
    return status;
}
