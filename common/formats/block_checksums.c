#include "common/formats/block_checksums.h"

#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "common/base/memory.h"
#include "kernels/counts.h"

enum { FIRST_VERSION = 2, WINDOW_BLOCKS = 16, PENDING_CHECKSUMS = 1 << 13 };

static uint32_t checksum_at(const char *data, int64_t bytes, int64_t start) {
    return (uint32_t)XXH3_64bits(data + start, (size_t)lm_min(bytes - start, LM_BLOCK_BYTES));
}

/* This reads bytes [start, end) of the range, which are whole blocks. */
static lm_status read_window(char *window, const lm_block_range *range, int64_t start, int64_t end, lm_error *err) {
    uint32_t checksums[WINDOW_BLOCKS];
    int64_t blocks = lm_block_count(end - start);
    LM_TRY(lm_input_read(range->file, window, range->position + start, end - start, err));
    LM_TRY(lm_input_read(range->index, checksums,
                         range->checksums_position + start / LM_BLOCK_BYTES * LM_BLOCK_CHECKSUM_BYTES,
                         blocks * LM_BLOCK_CHECKSUM_BYTES, err));
    for (int64_t block = 0; block < blocks; block++) {
        if (checksum_at(window, end - start, block * LM_BLOCK_BYTES) == checksums[block]) continue;
        return lm_refuse(
            err, "%s: the block at byte %" PRId64 " does not match its checksum in %s; copy or make the file again",
            range->file->path, range->position + start + block * LM_BLOCK_BYTES, range->index->path);
    }
    return LM_OK;
}

lm_status lm_block_range_read(void *out, const lm_block_range *range, int64_t offset, int64_t bytes, lm_error *err) {
    assert(offset >= 0 && offset + bytes <= range->bytes);
    if (range->checksums_position == 0) return lm_input_read(range->file, out, range->position + offset, bytes, err);
    char window[WINDOW_BLOCKS * LM_BLOCK_BYTES];
    int64_t wanted_end = offset + bytes, last_end = lm_min(lm_block_count(wanted_end) * LM_BLOCK_BYTES, range->bytes);
    for (int64_t at = offset; at < wanted_end;) {
        int64_t start = at - at % LM_BLOCK_BYTES, end = lm_min(start + (int64_t)sizeof window, last_end);
        LM_TRY(read_window(window, range, start, end, err));
        memcpy((char *)out + (at - offset), window + (at - start), (size_t)(lm_min(end, wanted_end) - at));
        at = end;
    }
    return LM_OK;
}

lm_status lm_block_checksums_locate(int64_t *position, lm_h5 *index, const char *name, int64_t blocks, lm_error *err) {
    *position = 0;
    if (index->version < FIRST_VERSION || blocks == 0) return LM_OK;
    lm_h5_shape shape;
    LM_TRY(lm_h5_get_shape(index, name, &shape, err));
    if (lm_h5_same_shape(shape, (lm_h5_shape){LM_I32, 1, {blocks}}))
        return lm_h5_get_position(index, name, position, err);
    return lm_refuse(err, "%s: '%s' is not %" PRId64 " values of int32; copy or make the file again", index->path, name,
                     blocks);
}

void lm_block_writer_open(lm_block_writer *writer, const char *index_path) {
    *writer = (lm_block_writer){.spool_path = lm_format("%s.blocks", index_path),
                                .pending = lm_alloc(PENDING_CHECKSUMS, sizeof *writer->pending)};
}

static lm_status spool_pending(lm_block_writer *writer, lm_error *err) {
    if (!writer->spool.path) LM_TRY(lm_output_open(&writer->spool, writer->spool_path, err));
    int64_t bytes = writer->pending_count * LM_BLOCK_CHECKSUM_BYTES;
    writer->pending_count = 0;
    return lm_output_append(&writer->spool, writer->pending, bytes, err);
}

lm_status lm_block_writer_add(lm_block_writer *writer, const void *data, int64_t bytes, lm_error *err) {
    for (int64_t start = 0; start < bytes; start += LM_BLOCK_BYTES) {
        if (writer->pending_count == PENDING_CHECKSUMS) LM_TRY(spool_pending(writer, err));
        writer->pending[writer->pending_count++] = checksum_at(data, bytes, start);
    }
    return LM_OK;
}

void lm_block_writer_clear(lm_block_writer *writer) {
    lm_output_close(&writer->spool);
    writer->pending_count = 0;
}

static lm_status put_spooled(const lm_block_writer *writer, lm_h5 *index, const char *name, lm_h5_shape shape,
                             lm_error *err) {
    lm_input spooled;
    LM_TRY(lm_input_open(&spooled, writer->spool.temporary, err));
    uint32_t piece[PENDING_CHECKSUMS];
    lm_status status = LM_OK;
    for (int64_t offset = 0; offset < writer->spool.bytes && !status; offset += (int64_t)sizeof piece) {
        status = lm_input_read(&spooled, piece, offset, sizeof piece, err);
        if (!status)
            status =
                lm_h5_put_piece(index, name, shape, offset / LM_BLOCK_CHECKSUM_BYTES, PENDING_CHECKSUMS, piece, err);
    }
    lm_input_close(&spooled);
    return status;
}

lm_status lm_block_writer_put(lm_block_writer *writer, lm_h5 *index, const char *name, lm_error *err) {
    int64_t spooled = writer->spool.bytes / LM_BLOCK_CHECKSUM_BYTES;
    lm_h5_shape shape = {LM_I32, 1, {spooled + writer->pending_count}};
    lm_status status = spooled > 0 ? put_spooled(writer, index, name, shape, err) : LM_OK;
    if (!status && writer->pending_count > 0)
        status = lm_h5_put_piece(index, name, shape, spooled, writer->pending_count, writer->pending, err);
    lm_block_writer_clear(writer);
    return status;
}

void lm_block_writer_close(lm_block_writer *writer) {
    lm_output_close(&writer->spool);
    free(writer->spool_path);
    free(writer->pending);
    *writer = (lm_block_writer){0};
}
