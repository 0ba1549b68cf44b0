#include "shard/bare.h"

#include <inttypes.h>

#include "kernels/counts.h"

enum { SAMPLE_TOKENS = 1 << 20 };

const lm_option lm_bare_option_table[] = {
    {LM_OPTION(lm_bare_options, tokenizer, LM_OPT_TEXT), NULL,
     "the tokenizer that made the files, or a dataset's .h5 that has it. Its end or start token divides the documents",
     "FILE|DIR"},
    {LM_OPTION(lm_bare_options, eos_token, LM_OPT_TEXT), NULL, "the tokenizer's end token, if its files name none"},
    {LM_OPTION(lm_bare_options, eos_token_id, LM_OPT_COUNT), NULL,
     "the id that ends each document, as in Argonne's files", .max = INT32_MAX},
    {LM_OPTION(lm_bare_options, bos_token_id, LM_OPT_COUNT), NULL,
     "the id that starts each document. In llm.c's files it is 50256 for GPT-2, and 128000 for Llama 3",
     .max = INT32_MAX},
    {0},
};

lm_status lm_bare_tokenizer_load(lm_tokenizer_files *tokenizer, const lm_bare_options *options, lm_error *err) {
    *tokenizer = (lm_tokenizer_files){0};
    if (options->eos_token_id != LM_UNSET && options->bos_token_id != LM_UNSET)
        return lm_refuse(err, "--eos_token_id and --bos_token_id: one token divides the documents; give one of them");
    if (options->tokenizer && lm_ends_with(options->tokenizer, ".h5"))
        return lm_index_tokenizer_load(tokenizer, options->tokenizer, options->eos_token, err);
    if (options->tokenizer) return lm_tokenizer_files_load(tokenizer, options->tokenizer, options->eos_token, err);
    if (!options->eos_token) return LM_OK;
    return lm_refuse(err, "--eos_token names a token of --tokenizer; give that too, or the id with --eos_token_id");
}

lm_status lm_check_same_tokenizer(const lm_tokenizer_files *found, const char *path, const lm_tokenizer_files *wanted,
                                  const char *wanted_path, lm_error *err) {
    if (!lm_tokenizers_differ(found, wanted)) return LM_OK;
    return lm_refuse(err,
                     "%s: its tokenizer is %016" PRIx64 ", but that of %s is %016" PRIx64
                     "; use one tokenizer and end token for all, as --tokenizer NAME.h5 takes both from an index",
                     path, found->hash, wanted_path, wanted->hash);
}

lm_status lm_check_highest_id(int64_t id, const lm_tokenizer_files *tokenizer, const char *path, lm_error *err) {
    if (id > INT32_MAX)
        return lm_refuse(err, "%s: holds the id %" PRId64 ", which no tokenizer has; copy or make the file again", path,
                         id);
    if (!tokenizer->json || id < tokenizer->vocab_size) return LM_OK;
    return lm_refuse(err,
                     "%s: holds the id %" PRId64 ", but the tokenizer's highest is %" PRId64
                     "; give the tokenizer that made it",
                     path, id, tokenizer->vocab_size - 1);
}

static int64_t count_token(const char *tokens, int token_bytes, int64_t count, int32_t id) {
    int64_t found = 0;
    for (int64_t at = 0; id >= 0; at++, found++) {
        at += lm_find_token(tokens + at * token_bytes, token_bytes, count - at, (uint32_t)id);
        if (at == count) break;
    }
    return found;
}

/* llm.c puts Llama 3's start token, or GPT-2's end token, before each document. Others put the end token after it. */
static lm_status infer_marker(lm_marker *marker, lm_token_stream *stream, int32_t eos, int32_t bos, lm_error *err) {
    int64_t ends = 0, starts = 0, sample = lm_min(stream->listing->table.tokens, SAMPLE_TOKENS);
    bool end_comes_first = false;
    for (int64_t done = 0, count; done < sample; done += count) {
        const void *tokens;
        LM_TRY(lm_token_stream_take(stream, &tokens, &count, sample - done, err));
        if (done == 0) end_comes_first = count_token(tokens, stream->token_bytes, 1, eos) > 0;
        ends += count_token(tokens, stream->token_bytes, count, eos);
        starts += count_token(tokens, stream->token_bytes, count, bos);
    }
    *marker = eos < 0 || starts > ends ? (lm_marker){(uint32_t)bos, true} : (lm_marker){(uint32_t)eos, end_comes_first};
    return LM_OK;
}

lm_status lm_choose_marker(lm_marker *marker, const lm_listing *listing, const lm_bare_options *options,
                           const lm_tokenizer_files *tokenizer, lm_error *err) {
    const char *path = listing->files.items->path;
    bool starts = options->bos_token_id != LM_UNSET;
    *marker = (lm_marker){(uint32_t)(starts ? options->bos_token_id : options->eos_token_id), starts};
    if (starts || options->eos_token_id != LM_UNSET) return LM_OK;
    int32_t eos = tokenizer->special[LM_TOKEN_EOS].id, bos = tokenizer->special[LM_TOKEN_BOS].id;
    bool may_be_absent = listing->foreign == LM_HEADERLESS || listing->foreign == LM_NUMPY;
    if (may_be_absent && (!options->tokenizer || (eos < 0 && bos < 0))) {
        *marker = LM_NO_MARKER;
        return LM_OK;
    }
    if (!options->tokenizer && listing->foreign == LM_TABLE)
        return lm_refuse(err,
                         "%s: --join_rows needs the token that divides its documents; give --tokenizer, --eos_token_id "
                         "or --bos_token_id",
                         path);
    if (!options->tokenizer)
        return lm_refuse(err,
                         "%s: has no index from lm-tokenize to say where its documents start; give --tokenizer, "
                         "--eos_token_id or --bos_token_id, or name a shard's dataset by its .h5",
                         path);
    if (eos < 0 && bos < 0)
        return lm_refuse(err, "%s: names no end token to divide %s by; give --eos_token", options->tokenizer, path);
    lm_meter meter = lm_meter_start("sampling", SAMPLE_TOKENS);
    lm_token_stream stream;
    lm_token_stream_open(&stream, listing, lm_listing_token_bytes(listing), &meter);
    lm_status status = infer_marker(marker, &stream, eos, bos, err);
    marker->may_be_absent = may_be_absent;
    lm_token_stream_close(&stream);
    return status;
}

void lm_splitter_open(lm_splitter *splitter, const lm_listing *listing, lm_marker marker, lm_meter *meter) {
    *splitter = (lm_splitter){.marker = marker};
    lm_token_stream_open(&splitter->stream, listing, lm_listing_token_bytes(listing), meter);
}

static lm_status take_piece(lm_splitter *splitter, lm_error *err) {
    const void *tokens;
    LM_TRY(lm_token_stream_take(&splitter->stream, &tokens, &splitter->left_in_piece, INT64_MAX, err));
    splitter->piece = tokens;
    uint32_t highest = lm_highest_token(tokens, splitter->stream.token_bytes, splitter->left_in_piece);
    splitter->highest_id = (uint32_t)lm_max(splitter->highest_id, highest);
    return LM_OK;
}

lm_status lm_splitter_next(lm_splitter *splitter, lm_error *err) {
    const lm_listing *listing = splitter->stream.listing;
    int token_bytes = splitter->stream.token_bytes;
    while (splitter->scanned < listing->table.tokens) {
        if (splitter->left_in_piece == 0) LM_TRY(take_piece(splitter, err));
        int64_t before = lm_find_token(splitter->piece, token_bytes, splitter->left_in_piece, splitter->marker.id);
        bool found = before < splitter->left_in_piece;
        splitter->scanned += before + found;
        splitter->piece += (before + found) * token_bytes;
        splitter->left_in_piece -= before + found;
        splitter->marker_seen |= found;
        if (found && splitter->scanned - splitter->marker.starts > splitter->end) {
            splitter->end = splitter->scanned - splitter->marker.starts;
            return LM_OK;
        }
    }
    splitter->end = listing->table.tokens;
    if (splitter->marker_seen || splitter->marker.may_be_absent) return LM_OK;
    return lm_refuse(err,
                     "%s: the id %" PRIu32 ", which is to divide its documents, never occurs; give the right "
                     "--tokenizer, --eos_token_id or --bos_token_id",
                     listing->files.items->path, splitter->marker.id);
}

void lm_splitter_close(lm_splitter *splitter) {
    lm_token_stream_close(&splitter->stream);
}
