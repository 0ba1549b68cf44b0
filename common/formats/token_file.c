#include "common/formats/token_file.h"

#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/ownership.h"
#include "kernels/counts.h"

enum { MAGIC_16 = 20240520, VERSION_16 = 1, MAGIC_32 = 20240801, VERSION_32 = 7 };
enum { BUFFER_TOKENS = 1 << 18, PIECE_TOKENS = 1 << 13, WRITEBACK_BYTES = 8 << 20, PROBED_BLOCKS = 64 };
static_assert(BUFFER_TOKENS % LM_BLOCK_BYTES == 0, "a full buffer is whole blocks");

typedef struct {
    int32_t magic, version, count, unused[253];
} token_header;

static_assert(sizeof(token_header) == LM_TOKEN_HEADER_BYTES, "the header has no padding");

static const token_header UNCOUNTED_HEADER = {.magic = MAGIC_32};

static lm_status decode_header(lm_token_file *file, const token_header *header, const lm_input *in, lm_error *err) {
    bool uncounted = memcmp(header, &UNCOUNTED_HEADER, sizeof *header) == 0, wide = header->magic == MAGIC_32;
    int version = wide ? VERSION_32 : VERSION_16, token_bytes = wide ? 4 : 2;
    if (!uncounted && header->version != version)
        return lm_refuse(err, "%s: header: version %d, but magic %d has version %d; copy or make the file again",
                         in->path, header->version, header->magic, version);
    if (header->count < 0)
        return lm_refuse(err, "%s: header: the token count is %d; copy or make the file again", in->path,
                         header->count);

    int64_t tokens = uncounted ? (in->bytes - LM_TOKEN_HEADER_BYTES + 3) / 4 : header->count;
    int64_t promised = LM_TOKEN_HEADER_BYTES + tokens * token_bytes;
    if (in->bytes != promised)
        return lm_refuse(
            err, "%s: %s: %" PRId64 " bytes, but its %" PRId64 " tokens make %" PRId64 "; copy or make the file again",
            in->path, in->bytes < promised ? "truncated" : "trailing bytes", in->bytes, tokens, promised);
    *file = (lm_token_file){.tokens = tokens, .token_bytes = token_bytes};
    return LM_OK;
}

bool lm_has_token_header(const char *path) {
    return lm_file_starts_with(path, &(int32_t){MAGIC_16}, sizeof(int32_t)) ||
           lm_file_starts_with(path, &(int32_t){MAGIC_32}, sizeof(int32_t));
}

lm_status lm_token_file_open(lm_input *in, lm_token_file *file, const char *path, lm_error *err) {
    token_header header = {0};
    LM_TRY(lm_input_open(in, path, err));
    LM_TRY(lm_input_read(in, &header, 0, lm_min(in->bytes, LM_TOKEN_HEADER_BYTES), err));
    if (in->bytes >= (int64_t)sizeof header.magic && header.magic != MAGIC_16 && header.magic != MAGIC_32)
        return lm_refuse(err, "%s: byte 0: magic %d, but a token file has %d or %d; name a .bin from lm-tokenize", path,
                         header.magic, MAGIC_16, MAGIC_32);
    if (in->bytes < LM_TOKEN_HEADER_BYTES)
        return lm_refuse(err, "%s: truncated: %" PRId64 " bytes, but the header takes %d; copy or make the file again",
                         path, in->bytes, LM_TOKEN_HEADER_BYTES);
    LM_TRY(decode_header(file, &header, in, err));
    return lm_file_fingerprint(&file->fingerprint, in, err);
}

lm_status lm_token_file_open_listed(lm_input *in, const char *path, const lm_token_file *listed, const char *index_path,
                                    lm_error *err) {
    lm_token_file found;
    *in = (lm_input){0};
    if (!lm_path_exists(path) && errno == ENOENT)
        return lm_refuse(err, "%s: missing, but %s lists it; copy them together or make them again", path, index_path);
    LM_TRY(lm_token_file_open(in, &found, path, err));
    if (found.tokens != listed->tokens || found.token_bytes != listed->token_bytes)
        return lm_refuse(err,
                         "%s: %" PRId64 " tokens of %d bytes, but %s lists %" PRId64
                         " of %d; copy them together or make them again",
                         path, found.tokens, found.token_bytes, index_path, listed->tokens, listed->token_bytes);
    if (found.fingerprint != listed->fingerprint)
        return lm_refuse(err,
                         "%s: not the file that %s lists: its checksum at both ends is %016" PRIx64 ", not %016" PRIx64
                         "; copy them together or make them again",
                         path, index_path, found.fingerprint, listed->fingerprint);
    return LM_OK;
}

lm_status lm_token_file_verify(const lm_input *in, const lm_token_file *listed, lm_error *err) {
    uint64_t found;
    LM_TRY(lm_file_checksum(&found, in, LM_TOKEN_HEADER_BYTES, listed->tokens * listed->token_bytes, err));
    return lm_token_file_compare(listed, found, in->path, err);
}

lm_status lm_token_file_compare(const lm_token_file *listed, uint64_t checksum, const char *path, lm_error *err) {
    if (checksum == listed->checksum) return LM_OK;
    return lm_refuse(err, "%s: checksum %016" PRIx64 ", but its index has %016" PRIx64 "; copy or make the file again",
                     path, checksum, listed->checksum);
}

static lm_block_range range_of(const lm_input *in, const lm_token_file *file, const lm_input *index) {
    return (lm_block_range){in, LM_TOKEN_HEADER_BYTES, file->tokens * file->token_bytes, index,
                            file->block_checksums_position};
}

/* A file that was cut short is known by the count in its header. */
static lm_status prove_by_header(const lm_input *in, const lm_token_file *listed, lm_error *err) {
    token_header header;
    LM_TRY(lm_input_read(in, &header, 0, sizeof header, err));
    return lm_proved_if(header.magic == (listed->token_bytes == 4 ? MAGIC_32 : MAGIC_16) &&
                        header.count == listed->tokens);
}

static lm_status find_sound_block(const lm_block_range *range, lm_error *err) {
    int64_t blocks = range->bytes / LM_BLOCK_BYTES;
    lm_status status = LM_BAD_INPUT;
    for (int64_t block = 0; block < blocks && status == LM_BAD_INPUT; block += lm_ceil_div(blocks, PROBED_BLOCKS))
        status = lm_block_range_read(&(char){0}, range, block * LM_BLOCK_BYTES, 1, err);
    return status;
}

lm_status lm_token_file_prove_listed(const char *path, const lm_token_file *listed, const char *index_path,
                                     lm_error *err) {
    lm_input in, index = {0};
    lm_status status = lm_token_file_open_listed(&in, path, listed, index_path, err);
    lm_block_range range = range_of(&in, listed, &index);
    int64_t missing_bytes = range.position + range.bytes - in.bytes;
    if (status == LM_BAD_INPUT && in.path && missing_bytes > 0) status = prove_by_header(&in, listed, err);
    if (status == LM_BAD_INPUT && in.path && missing_bytes == 0 && listed->block_checksums_position > 0) {
        status = lm_input_open(&index, index_path, err);
        if (!status) status = find_sound_block(&range, err);
    }
    lm_input_close(&index);
    lm_input_close(&in);
    return status;
}

lm_status lm_token_file_read(int32_t *ids, const lm_input *in, const lm_token_file *file, const lm_input *index,
                             int64_t first, int64_t count, lm_error *err) {
    lm_block_range range = range_of(in, file, index);
    if (file->token_bytes == 4) return lm_block_range_read(ids, &range, 4 * first, 4 * count, err);
    uint16_t piece[PIECE_TOKENS];
    for (int64_t done = 0; done < count; done += PIECE_TOKENS) {
        int64_t length = lm_min(count - done, PIECE_TOKENS);
        LM_TRY(lm_block_range_read(piece, &range, 2 * (first + done), 2 * length, err));
        lm_convert_tokens(ids + done, sizeof *ids, piece, 2, length);
    }
    return LM_OK;
}

lm_status lm_token_output_open(lm_token_output *out, const char *path, int token_bytes, lm_block_writer *blocks,
                               lm_error *err) {
    assert(token_bytes == 2 || token_bytes == 4);
    *out = (lm_token_output){.file.token_bytes = token_bytes, .max_counted = INT32_MAX, .blocks = blocks};
    LM_TRY(lm_output_open(&out->output, path, err));
    out->checksum = lm_checksum_start();
    out->buffer = lm_alloc(BUFFER_TOKENS, (size_t)token_bytes);
    return lm_output_append(&out->output, &(token_header){0}, LM_TOKEN_HEADER_BYTES, err);
}

static lm_status flush(lm_token_output *out, lm_error *err) {
    int64_t bytes = out->buffered * out->file.token_bytes, before = out->output.bytes / WRITEBACK_BYTES;
    out->buffered = 0;
    XXH3_64bits_update(out->checksum, out->buffer, (size_t)bytes);
    LM_TRY(lm_block_writer_add(out->blocks, out->buffer, bytes, err));
    LM_TRY(lm_output_append(&out->output, out->buffer, bytes, err));
    /* The disk starts on these while the next are made, and the closing sync has little left to wait for. */
    if (out->output.bytes / WRITEBACK_BYTES > before)
        sync_file_range(out->output.descriptor, before * WRITEBACK_BYTES, WRITEBACK_BYTES, SYNC_FILE_RANGE_WRITE);
    return LM_OK;
}

static lm_status append(lm_token_output *out, const void *tokens, int token_bytes, int64_t count, lm_error *err) {
    int stored_bytes = out->file.token_bytes;
    uint32_t highest = stored_bytes < token_bytes ? lm_highest_token(tokens, token_bytes, count) : 0;
    if (highest > UINT16_MAX)
        return lm_refuse(err, "%s: id %u does not fit uint16; use --dtype uint32", out->output.path, highest);
    for (int64_t done = 0, length; done < count; done += length) {
        length = lm_min(count - done, BUFFER_TOKENS - out->buffered);
        lm_convert_tokens((char *)out->buffer + out->buffered * stored_bytes, stored_bytes,
                          (const char *)tokens + done * token_bytes, token_bytes, length);
        out->buffered += length;
        out->file.tokens += length;
        if (out->buffered == BUFFER_TOKENS) LM_TRY(flush(out, err));
    }
    return LM_OK;
}

static lm_status widen(lm_token_output *out, lm_error *err) {
    lm_input written;
    LM_TRY(flush(out, err));
    LM_TRY(lm_input_open(&written, out->output.temporary, err));
    lm_path path = lm_path_of("%s", out->output.path);
    lm_token_file narrow = out->file;
    lm_block_writer *blocks = out->blocks;
    int64_t tokens = narrow.tokens, max_counted = out->max_counted;
    lm_log("%s: more tokens than a uint16 file can count, so it becomes uint32", path.text);

    lm_token_output_close(out); /* `written` stays open after its name is gone. */
    lm_block_writer_clear(blocks);
    lm_status status = lm_token_output_open(out, path.text, 4, blocks, err);
    out->max_counted = max_counted;
    int32_t piece[PIECE_TOKENS];
    for (int64_t done = 0; done < tokens && !status; done += PIECE_TOKENS) {
        int64_t length = lm_min(tokens - done, PIECE_TOKENS);
        status = lm_token_file_read(piece, &written, &narrow, NULL, done, length, err);
        if (!status) status = append(out, piece, sizeof *piece, length, err);
    }
    lm_input_close(&written);
    return status;
}

lm_status lm_token_output_add(lm_token_output *out, const int32_t *ids, int64_t count, lm_error *err) {
    if (out->file.token_bytes == 2 && out->file.tokens + count > out->max_counted) LM_TRY(widen(out, err));
    return append(out, ids, sizeof *ids, count, err);
}

lm_status lm_token_output_add_stored(lm_token_output *out, const void *tokens, int64_t count, lm_error *err) {
    assert(out->file.token_bytes == 4 || out->file.tokens + count <= out->max_counted);
    return append(out, tokens, out->file.token_bytes, count, err);
}

static token_header encode_header(const lm_token_output *out) {
    if (out->file.tokens > out->max_counted) return UNCOUNTED_HEADER;
    bool wide = out->file.token_bytes == 4;
    return (token_header){wide ? MAGIC_32 : MAGIC_16, wide ? VERSION_32 : VERSION_16, (int32_t)out->file.tokens};
}

static void release_memory(lm_token_output *out) {
    XXH3_freeState(out->checksum);
    free(out->buffer);
    out->checksum = NULL;
    out->buffer = NULL;
}

lm_status lm_token_output_finish(lm_token_output *out, lm_error *err) {
    token_header header = encode_header(out);
    LM_TRY(flush(out, err));
    LM_TRY(lm_output_write_at(&out->output, 0, &header, sizeof header, err));
    LM_TRY(lm_output_finish(&out->output, err));
    out->file.checksum = XXH3_64bits_digest(out->checksum);
    release_memory(out);

    lm_input written;
    lm_status status = lm_input_open(&written, out->output.temporary, err);
    if (!status) status = lm_file_fingerprint(&out->file.fingerprint, &written, err);
    lm_input_close(&written);
    return status;
}

void lm_token_output_close(lm_token_output *out) {
    release_memory(out);
    lm_output_close(&out->output);
    *out = (lm_token_output){0};
}
