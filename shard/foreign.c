#include "shard/foreign.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/foreign/recognition.h"
#include "common/formats/megatron_index.h"
#include "common/formats/numpy_array.h"
#include "kernels/counts.h"

/* The two ends of a file do not tell it from others: Arrow files of equal rows start and end alike. */
enum { FINGERPRINT_BLOCKS = 64 };
enum { STORED_BYTES = 256 << 10 };

static lm_status open_and_identify(lm_input *in, uint64_t *fingerprint, const char *path, lm_error *err) {
    LM_TRY(lm_input_open(in, path, err));
    return lm_file_sample_hash(fingerprint, in, FINGERPRINT_BLOCKS, err);
}

static lm_status measure_array(lm_token_file *file, const lm_input *in, int token_bytes, lm_error *err) {
    lm_array_guess guess;
    LM_TRY(lm_guess_array(&guess, in->path, err));
    if (guess.other_format) return lm_refuse(err, "%s: %s", in->path, guess.other_format);
    if (in->bytes % token_bytes != 0)
        return lm_refuse(
            err, "%s: its %" PRId64 " bytes are no whole number of uint%d; check --input_dtype, or copy the file again",
            in->path, in->bytes, 8 * token_bytes);
    file->tokens = in->bytes / token_bytes;
    file->token_bytes = token_bytes;
    if (guess.is_clear && guess.token_bytes != token_bytes)
        lm_log("warning: %s looks like an array of uint%d; check --input_dtype", in->path, 8 * guess.token_bytes);
    return LM_OK;
}

static lm_status measure_numpy(lm_token_file *file, const lm_input *in, lm_error *err) {
    lm_numpy_array array;
    LM_TRY(lm_numpy_read_header(&array, in, err));
    file->tokens = array.tokens;
    file->token_bytes = array.type.bytes <= 2 ? 2 : 4;
    return LM_OK;
}

static lm_status measure_megatron(lm_token_file *file, const lm_input *in, lm_error *err) {
    lm_path index_path = lm_megatron_paths_of(in->path).index;
    lm_megatron_index index;
    lm_status status = lm_megatron_index_open(&index, index_path.text, err);
    lm_megatron_index_close(&index);
    LM_TRY(status);
    file->tokens = index.tokens;
    file->token_bytes = index.type.bytes <= 2 ? 2 : 4;
    int64_t promised = index.tokens * index.type.bytes;
    if (in->bytes == promised) return LM_OK;
    return lm_refuse(err,
                     "%s: %s: %" PRId64 " bytes, but the %" PRId64 " tokens of %s make %" PRId64
                     "; copy them together or make them again",
                     in->path, in->bytes < promised ? "truncated" : "trailing bytes", in->bytes, index.tokens,
                     index_path.text, promised);
}

static lm_status open_column(lm_table *table, const char *path, const char *column, lm_error *err) {
    lm_table_request request = {path, LM_ROWS_OF_IDS, column, "lm-shard takes token ids, and lm-tokenize takes text",
                                .is_optional = strcmp(column, LM_MASK_COLUMN) == 0};
    return lm_table_open(table, &request, err);
}

/* The survey counts the tokens, and widens the dataset if an id needs it. */
static lm_status check_table(lm_token_file *file, const char *path, lm_error *err) {
    lm_table table;
    lm_status status = open_column(&table, path, LM_IDS_COLUMN, err);
    lm_table_close(&table);
    file->token_bytes = 2;
    return status;
}

lm_status lm_foreign_list(lm_listing *listing, const char *path, lm_foreign_format format, int array_bytes,
                          lm_error *err) {
    lm_path data = format == LM_MEGATRON ? lm_megatron_paths_of(path).bin : lm_path_of("%s", path);
    lm_input in;
    lm_token_file file = {0};
    *listing = (lm_listing){0};
    lm_status status = open_and_identify(&in, &file.fingerprint, data.text, err);
    if (!status && format == LM_HEADERLESS) status = measure_array(&file, &in, array_bytes, err);
    if (!status && format == LM_NUMPY) status = measure_numpy(&file, &in, err);
    if (!status && format == LM_MEGATRON) status = measure_megatron(&file, &in, err);
    if (!status && format == LM_TABLE) status = check_table(&file, path, err);
    lm_input_close(&in);
    LM_TRY(status);
    lm_listing_of_bare_file(listing, data.text, file);
    listing->foreign = format;
    if (format == LM_TABLE) lm_source_files_add(&listing->source_files, file.fingerprint);
    return LM_OK;
}

struct lm_foreign_reader {
    const lm_listing *listing;
    int64_t next_file;
    lm_input in; /* It is closed between files. */
    lm_integer_type type;
    int64_t document, token;  /* The next token has this location in its file. */
    int64_t left_in_document; /* In a row, this counts up to the last token that the mask keeps. */
    uint32_t *ids;

    /* These serve arrays and Megatron's files. */
    lm_megatron_index index;
    int64_t offset; /* The file has been read up to this byte. */
    char *stored;
    int64_t first_stored, end_stored; /* These tokens of `stored` were read but not yet given. */

    /* These serve a table. Without a column for it, the mask's table stays closed and mask.ids is NULL. */
    lm_table id_table, mask_table;
    lm_table_row row, mask;
};

lm_foreign_reader *lm_foreign_open(const lm_listing *listing) {
    lm_foreign_reader *reader = lm_alloc(1, sizeof *reader);
    reader->listing = listing;
    reader->stored = lm_alloc(STORED_BYTES, 1);
    reader->ids = lm_alloc(LM_PIECE_TOKENS, sizeof *reader->ids);
    return reader;
}

static void close_file(lm_foreign_reader *reader) {
    lm_megatron_index_close(&reader->index);
    lm_table_close(&reader->id_table);
    lm_table_close(&reader->mask_table);
    lm_input_close(&reader->in);
}

static lm_status refuse_change(const char *path, lm_error *err) {
    return lm_refuse(err, "%s: changed while in use; restore it, or start again on the new data", path);
}

static lm_status open_table(lm_foreign_reader *reader, lm_error *err) {
    reader->type = (lm_integer_type){sizeof *reader->row.ids, true};
    reader->mask = (lm_table_row){0};
    LM_TRY(open_column(&reader->id_table, reader->in.path, LM_IDS_COLUMN, err));
    return open_column(&reader->mask_table, reader->in.path, LM_MASK_COLUMN, err);
}

static lm_status open_numpy(lm_foreign_reader *reader, lm_error *err) {
    lm_numpy_array array;
    LM_TRY(lm_numpy_read_header(&array, &reader->in, err));
    reader->type = array.type;
    reader->offset = array.offset;
    return LM_OK;
}

static lm_status open_next_file(lm_foreign_reader *reader, lm_error *err) {
    const lm_shard *listed = &reader->listing->files.items[reader->next_file++];
    uint64_t fingerprint;
    LM_TRY(open_and_identify(&reader->in, &fingerprint, listed->path, err));
    if (fingerprint != listed->file.fingerprint) return refuse_change(listed->path, err);
    posix_fadvise(reader->in.descriptor, 0, 0, POSIX_FADV_SEQUENTIAL);
    reader->document = -1;
    reader->offset = reader->first_stored = reader->end_stored = 0;
    if (reader->listing->foreign == LM_TABLE) return open_table(reader, err);
    if (reader->listing->foreign == LM_NUMPY) return open_numpy(reader, err);
    reader->type = (lm_integer_type){listed->file.token_bytes, false};
    if (reader->listing->foreign != LM_MEGATRON) return LM_OK;
    LM_TRY(lm_megatron_index_open(&reader->index, lm_megatron_paths_of(listed->path).index.text, err));
    reader->type = reader->index.type;
    return reader->index.tokens * reader->type.bytes == reader->in.bytes ? LM_OK
                                                                         : refuse_change(reader->index.in.path, err);
}

static lm_status refuse_null(const lm_foreign_reader *reader, const char *column, lm_error *err) {
    return lm_refuse(err, "%s: row %" PRId64 ": %s is null or holds a null; filter such rows out", reader->in.path,
                     reader->row.number, column);
}

/* The mask alone tells padding, since the padding token is often the end token too. */
static lm_status next_row(int64_t *tokens, lm_foreign_reader *reader, lm_error *err) {
    lm_table_row *row = &reader->row, *mask = &reader->mask;
    LM_TRY(lm_table_next(row, &reader->id_table, err));
    *tokens = row->is_end ? -1 : row->count;
    if (!row->is_end && row->is_null) return refuse_null(reader, LM_IDS_COLUMN, err);
    if (row->is_end || !reader->mask_table.reader) return LM_OK;
    LM_TRY(lm_table_next(mask, &reader->mask_table, err));
    if (mask->is_null) return refuse_null(reader, LM_MASK_COLUMN, err);
    if (mask->is_end || mask->count != row->count)
        return lm_refuse(err,
                         "%s: row %" PRId64 ": has %" PRId64 " " LM_IDS_COLUMN ", but its " LM_MASK_COLUMN
                         " has %" PRId64 " entries; remove that column, or make the file again",
                         reader->in.path, row->number, row->count, mask->count);
    while (*tokens > 0 && !mask->ids[*tokens - 1])
        --*tokens;
    return LM_OK;
}

/* This closes the file after its last document. An array is read as one. */
static lm_status start_document(lm_foreign_reader *reader, lm_error *err) {
    int64_t tokens = reader->document < 0 ? (reader->in.bytes - reader->offset) / reader->type.bytes : -1;
    if (reader->listing->foreign == LM_MEGATRON) LM_TRY(lm_megatron_index_next(&tokens, &reader->index, err));
    if (reader->listing->foreign == LM_TABLE) LM_TRY(next_row(&tokens, reader, err));
    if (tokens < 0) close_file(reader);
    reader->left_in_document = lm_max(tokens, 0);
    reader->document++;
    reader->token = 0;
    return LM_OK;
}

static lm_path locate(const lm_foreign_reader *reader, int64_t token) {
    switch (reader->listing->foreign) {
    case LM_TABLE:
        return lm_path_of("row %" PRId64 ", token %" PRId64 " (counting from 1)", reader->row.number, token + 1);
    case LM_MEGATRON:
        return lm_path_of("document %" PRId64 ", token %" PRId64 " (counting from 0)", reader->document, token);
    default: return lm_path_of("token %" PRId64 " (counting from 0)", token);
    }
}

static lm_status refuse_id(const lm_foreign_reader *reader, int64_t token, uint64_t bits, lm_error *err) {
    const lm_listing *listing = reader->listing;
    lm_path id = reader->type.is_signed ? lm_path_of("%" PRId64, (int64_t)bits) : lm_path_of("%" PRIu64, bits);
    const char *dtype = listing->foreign == LM_HEADERLESS ? "check --input_dtype, or " : "";
    if (bits > INT32_MAX)
        return lm_refuse(err, "%s: %s: the id is %s, which no tokenizer has; %smake the file again", reader->in.path,
                         locate(reader, token).text, id.text, dtype);
    return lm_refuse(
        err, "%s: %s: the id is %s, but the tokenizer's highest is %" PRId64 "; %sgive the tokenizer that made it",
        reader->in.path, locate(reader, token).text, id.text, listing->vocab_size - 1, dtype);
}

/* This makes a piece of the document's next `count` tokens, which lie at `stored`. */
static lm_status take(lm_piece *piece, lm_foreign_reader *reader, const void *stored, int64_t count, lm_error *err) {
    int64_t vocab_size = reader->listing->vocab_size;
    uint32_t highest_id = vocab_size > 0 ? (uint32_t)vocab_size - 1 : INT32_MAX;
    int64_t sound = lm_integers_to_ids(reader->ids, stored, reader->type, count, highest_id);
    if (sound < count) return refuse_id(reader, reader->token + sound, lm_integer_at(stored, reader->type, sound), err);
    reader->token += count;
    reader->left_in_document -= count;
    *piece = (lm_piece){reader->ids, count, reader->left_in_document == 0};
    return LM_OK;
}

static lm_status take_from_file(lm_piece *piece, lm_foreign_reader *reader, lm_error *err) {
    int width = reader->type.bytes;
    if (reader->first_stored == reader->end_stored) {
        int64_t bytes =
            lm_min(reader->in.bytes - reader->offset, lm_min((int64_t)LM_PIECE_TOKENS * width, STORED_BYTES));
        LM_TRY(lm_input_read(&reader->in, reader->stored, reader->offset, bytes, err));
        reader->offset += bytes;
        reader->first_stored = 0;
        reader->end_stored = bytes / width;
    }
    int64_t first = reader->first_stored, count = lm_min(reader->left_in_document, reader->end_stored - first);
    reader->first_stored += count;
    return take(piece, reader, reader->stored + first * width, count, err);
}

static lm_status take_from_row(lm_piece *piece, lm_foreign_reader *reader, lm_error *err) {
    const int64_t *mask = reader->mask.ids;
    for (; mask && !mask[reader->token]; reader->token++)
        reader->left_in_document--;
    int64_t most = lm_min(reader->left_in_document, LM_PIECE_TOKENS), count = mask ? 0 : most;
    while (count < most && mask[reader->token + count])
        count++;
    return take(piece, reader, reader->row.ids + reader->token, count, err);
}

lm_status lm_foreign_read(lm_piece *piece, lm_foreign_reader *reader, lm_error *err) {
    *piece = (lm_piece){0};
    while (reader->left_in_document == 0) {
        if (!reader->in.path && reader->next_file == reader->listing->files.count) return LM_OK;
        if (!reader->in.path) LM_TRY(open_next_file(reader, err));
        LM_TRY(start_document(reader, err));
    }
    return reader->listing->foreign == LM_TABLE ? take_from_row(piece, reader, err)
                                                : take_from_file(piece, reader, err);
}

void lm_foreign_close(lm_foreign_reader *reader) {
    if (!reader) return;
    close_file(reader);
    free(reader->stored);
    free(reader->ids);
    free(reader);
}
