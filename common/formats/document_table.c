#include "common/formats/document_table.h"

#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>

#include "common/base/memory.h"
#include "common/formats/file_hash.h"
#include "kernels/counts.h"

enum { PENDING_ENTRIES = 1 << 13 };
static_assert(PENDING_ENTRIES % LM_BLOCK_BYTES == 0, "a piece of an array is whole blocks");
static const int64_t MAX_TOKENS = INT64_C(1) << 56; /* byte positions stay far from overflow */
static const int64_t OFFSET_BYTES = sizeof(int64_t);

static const char *const array_names[LM_OFFSET_KINDS] = {"document_offsets", "text_offsets"};
static const char *const block_array_names[LM_OFFSET_KINDS] = {"document_offset_blocks", "text_offset_blocks"};

static int64_t array_bytes(const lm_document_table *table) {
    return (table->documents + 1) * OFFSET_BYTES;
}

static lm_status locate_array(lm_document_table *table, lm_h5 *index, int kind, lm_error *err) {
    const char *name = array_names[kind];
    lm_h5_shape shape;
    LM_TRY(lm_h5_get_shape(index, name, &shape, err));
    if (shape.dtype != LM_I64 || shape.ndim != 1 || shape.dims[0] != table->documents + 1)
        return lm_refuse(err, "%s: '%s' is not %" PRId64 " values of int64; copy or make the file again", index->path,
                         name, table->documents + 1);
    LM_TRY(lm_h5_get_position(index, name, &table->offsets[kind].position, err));
    LM_TRY(lm_block_checksums_locate(&table->offsets[kind].block_checksums_position, index, block_array_names[kind],
                                     lm_block_count(array_bytes(table)), err));
    return lm_h5_get_hash(index, name, "checksum", &table->offsets[kind].checksum, err);
}

lm_status lm_document_table_get(lm_document_table *table, lm_h5 *index, lm_error *err) {
    *table = (lm_document_table){0};
    LM_TRY(lm_h5_get_int(index, "/", "tokens", &table->tokens, err));
    LM_TRY(lm_h5_get_int(index, "/", "documents", &table->documents, err));
    LM_TRY(lm_h5_get_int(index, "/", "text_bytes", &table->text_bytes, err));
    LM_TRY(lm_h5_get_int(index, "/", "highest_id", &table->highest_id, err));
    LM_TRY(lm_h5_get_int(index, "/", "highest_id_document", &table->highest_id_document, err));
    if (table->documents < 0 || table->tokens < table->documents || table->tokens > MAX_TOKENS ||
        table->text_bytes < 0 || table->highest_id > INT32_MAX)
        return lm_refuse(err,
                         "%s: impossible counts: %" PRId64 " documents, %" PRId64 " tokens, %" PRId64
                         " text bytes, highest id %" PRId64 "; copy or make the file again",
                         index->path, table->documents, table->tokens, table->text_bytes, table->highest_id);
    for (int kind = 0; kind < LM_OFFSET_KINDS; kind++)
        LM_TRY(locate_array(table, index, kind, err));
    return LM_OK;
}

lm_status lm_document_table_read(int64_t *offsets, const lm_document_table *table, const lm_input *index,
                                 lm_offset_kind kind, int64_t first, int64_t count, lm_error *err) {
    assert(table->documents > 0 && first >= 0 && first + count <= table->documents + 1);
    lm_block_range array = {index, table->offsets[kind].position, array_bytes(table), index,
                            table->offsets[kind].block_checksums_position};
    LM_TRY(lm_block_range_read(offsets, &array, first * OFFSET_BYTES, count * OFFSET_BYTES, err));

    /* A document has at least one token, but may have no text. */
    int64_t least_step = kind == LM_TOKEN_OFFSETS, total = least_step ? table->tokens : table->text_bytes;
    for (int64_t i = 0, entry = first; i < count; i++, entry++) {
        int64_t lowest = i > 0 ? offsets[i - 1] + least_step : entry * least_step;
        int64_t highest = entry > 0 ? total - (table->documents - entry) * least_step : 0;
        if (entry == table->documents) lowest = total;
        if (offsets[i] < lowest || offsets[i] > highest)
            return lm_refuse(err,
                             "%s: %s[%" PRId64 "] is %" PRId64 ", outside %" PRId64 " to %" PRId64
                             "; copy or make the file again",
                             index->path, array_names[kind], entry, offsets[i], lowest, highest);
    }
    return LM_OK;
}

lm_status lm_document_table_verify(const lm_document_table *table, const lm_input *index, lm_error *err) {
    for (int kind = 0; kind < LM_OFFSET_KINDS; kind++) {
        uint64_t found;
        LM_TRY(lm_file_checksum(&found, index, table->offsets[kind].position, array_bytes(table), err));
        if (found != table->offsets[kind].checksum)
            return lm_refuse(err, "%s: '%s' does not match its checksum; copy or make the file again", index->path,
                             array_names[kind]);
    }
    return LM_OK;
}

lm_status lm_document_writer_open(lm_document_writer *writer, const char *index_path, lm_error *err) {
    *writer = (lm_document_writer){.table = {.highest_id = -1, .highest_id_document = -1}};
    writer->pending = lm_alloc(PENDING_ENTRIES, sizeof *writer->pending);
    writer->pending_count = 1; /* the leading zeros */
    lm_block_writer_open(&writer->blocks, lm_path_of("%s.offsets", index_path).text);
    return lm_output_open(&writer->spool, lm_path_of("%s.offsets", index_path).text, err);
}

static lm_status spool_pending(lm_document_writer *writer, lm_error *err) {
    int64_t bytes = writer->pending_count * (int64_t)sizeof *writer->pending;
    writer->pending_count = 0;
    return lm_output_append(&writer->spool, writer->pending, bytes, err);
}

lm_status lm_document_writer_add(lm_document_writer *writer, int64_t count, int64_t highest, int64_t text_bytes,
                                 lm_error *err) {
    assert(count > 0 && text_bytes >= 0);
    lm_document_table *table = &writer->table;
    if (highest > table->highest_id) {
        table->highest_id = highest;
        table->highest_id_document = table->documents;
    }
    table->documents++;
    table->tokens += count;
    table->text_bytes += text_bytes;

    if (writer->pending_count == PENDING_ENTRIES) LM_TRY(spool_pending(writer, err));
    int64_t *entry = writer->pending[writer->pending_count++];
    entry[LM_TOKEN_OFFSETS] = table->tokens;
    entry[LM_TEXT_OFFSETS] = table->text_bytes;
    return LM_OK;
}

static lm_status put_array(lm_document_writer *writer, const lm_input *spooled, lm_h5 *index, int kind, lm_error *err) {
    int64_t entries = writer->table.documents + 1, entry_bytes = sizeof *writer->pending;
    lm_h5_shape shape = {LM_I64, 1, {entries}};
    int64_t *column = lm_alloc(PENDING_ENTRIES, sizeof *column);
    lm_status status = LM_OK;
    for (int64_t first = 0; first < entries && !status; first += PENDING_ENTRIES) {
        int64_t count = lm_min(entries - first, PENDING_ENTRIES);
        status = lm_input_read(spooled, writer->pending, first * entry_bytes, count * entry_bytes, err);
        for (int64_t i = 0; i < count; i++)
            column[i] = writer->pending[i][kind];
        if (!status) status = lm_h5_put_piece(index, array_names[kind], shape, first, count, column, err);
        if (!status) status = lm_block_writer_add(&writer->blocks, column, count * OFFSET_BYTES, err);
    }
    free(column);
    return status ? status : lm_block_writer_put(&writer->blocks, index, block_array_names[kind], err);
}

lm_status lm_document_writer_put(lm_document_writer *writer, lm_h5 *index, lm_error *err) {
    LM_TRY(lm_h5_put_int(index, "/", "tokens", writer->table.tokens, err));
    LM_TRY(lm_h5_put_int(index, "/", "documents", writer->table.documents, err));
    LM_TRY(lm_h5_put_int(index, "/", "text_bytes", writer->table.text_bytes, err));
    LM_TRY(lm_h5_put_int(index, "/", "highest_id", writer->table.highest_id, err));
    LM_TRY(lm_h5_put_int(index, "/", "highest_id_document", writer->table.highest_id_document, err));
    LM_TRY(spool_pending(writer, err));
    lm_input spooled;
    lm_status status = lm_input_open(&spooled, writer->spool.temporary, err);
    for (int kind = 0; kind < LM_OFFSET_KINDS && !status; kind++)
        status = put_array(writer, &spooled, index, kind, err);
    lm_input_close(&spooled);
    return status;
}

void lm_document_writer_close(lm_document_writer *writer) {
    lm_output_close(&writer->spool);
    lm_block_writer_close(&writer->blocks);
    free(writer->pending);
    *writer = (lm_document_writer){0};
}
