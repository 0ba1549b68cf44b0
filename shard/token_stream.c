#include "shard/token_stream.h"

#include <assert.h>
#include <fcntl.h>
#include <stdlib.h>

#include "common/base/memory.h"
#include "kernels/counts.h"

void lm_token_stream_open(lm_token_stream *stream, const lm_listing *listing, int token_bytes, lm_meter *meter) {
    *stream = (lm_token_stream){listing, token_bytes, meter, .end_file = listing->files.count};
    int64_t piece = lm_min(listing->table.tokens, LM_PIECE_TOKENS);
    stream->checksum = lm_checksum_start();
    if (listing->foreign) stream->foreign = lm_foreign_open(listing);
    stream->stored = lm_alloc(piece, (size_t)lm_listing_token_bytes(listing));
    stream->converted = lm_alloc(listing->foreign ? LM_PIECE_TOKENS : piece, (size_t)token_bytes);
}

void lm_token_stream_choose_file(lm_token_stream *stream, int64_t file) {
    lm_input_close(&stream->in);
    stream->next_file = file;
    stream->end_file = file + 1;
    stream->offset = stream->count = 0;
}

static lm_status open_next_file(lm_token_stream *stream, lm_error *err) {
    assert(stream->next_file < stream->end_file);
    lm_input_close(&stream->in);
    LM_TRY(lm_listing_open(&stream->in, stream->listing, stream->next_file++, err));
    posix_fadvise(stream->in.descriptor, 0, 0, POSIX_FADV_SEQUENTIAL);
    stream->offset = LM_TOKEN_HEADER_BYTES;
    XXH3_64bits_reset(stream->checksum);
    return LM_OK;
}

static lm_status convert(lm_token_stream *stream, int stored_bytes, int64_t count, const char *path, lm_error *err) {
    if (stored_bytes == stream->token_bytes) return LM_OK;
    uint32_t highest = stream->token_bytes == 2 ? lm_highest_token(stream->tokens, stored_bytes, count) : 0;
    if (highest > UINT16_MAX) return lm_refuse(err, "%s: id %u does not fit uint16; use --dtype uint32", path, highest);
    lm_convert_tokens(stream->converted, stream->token_bytes, stream->tokens, stored_bytes, count);
    stream->tokens = stream->converted;
    return LM_OK;
}

static lm_status read_foreign_piece(lm_token_stream *stream, lm_error *err) {
    const char *path = stream->listing->files.items->path;
    lm_piece piece;
    LM_TRY(lm_foreign_read(&piece, stream->foreign, err));
    if (piece.count == 0)
        return lm_refuse(err, "%s: changed while in use; restore it, or start again on the new data", path);
    stream->tokens = (const char *)piece.ids;
    LM_TRY(convert(stream, sizeof *piece.ids, piece.count, path, err));
    stream->count = piece.count;
    return lm_meter_add(stream->meter, piece.count, err);
}

static lm_status read_piece(lm_token_stream *stream, lm_error *err) {
    while (stream->offset == stream->in.bytes)
        LM_TRY(open_next_file(stream, err));
    const lm_token_file *file = &stream->listing->files.items[stream->next_file - 1].file;
    int64_t count = lm_min((stream->in.bytes - stream->offset) / file->token_bytes, LM_PIECE_TOKENS);
    int64_t bytes = count * file->token_bytes;
    LM_TRY(lm_input_read(&stream->in, stream->stored, stream->offset, bytes, err));
    stream->offset += bytes;
    if (lm_listing_index_of(stream->listing, stream->next_file - 1)) {
        XXH3_64bits_update(stream->checksum, stream->stored, (size_t)bytes);
        if (stream->offset == stream->in.bytes)
            LM_TRY(lm_token_file_compare(file, XXH3_64bits_digest(stream->checksum), stream->in.path, err));
    }
    stream->tokens = stream->stored;
    LM_TRY(convert(stream, file->token_bytes, count, stream->in.path, err));
    stream->count = count;
    return lm_meter_add(stream->meter, count, err);
}

lm_status lm_token_stream_take(lm_token_stream *stream, const void **tokens, int64_t *count, int64_t most,
                               lm_error *err) {
    if (stream->count == 0) LM_TRY(stream->foreign ? read_foreign_piece(stream, err) : read_piece(stream, err));
    *tokens = stream->tokens;
    *count = lm_min(most, stream->count);
    stream->tokens += *count * stream->token_bytes;
    stream->count -= *count;
    return LM_OK;
}

void lm_token_stream_close(lm_token_stream *stream) {
    lm_input_close(&stream->in);
    lm_foreign_close(stream->foreign);
    XXH3_freeState(stream->checksum);
    free(stream->stored);
    free(stream->converted);
    *stream = (lm_token_stream){0};
}
