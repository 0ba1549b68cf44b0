#include "common/documents/reader.h"

#include <stdlib.h>
#include <xxhash.h>

#include "common/documents/file_names.h"
#include "common/text/unicode/utf8.h"
#include "kernels/counts.h"

enum {
    HEAD_BYTES = 64 << 10,
    CHUNK_BYTES = 256 << 10, /* A chunk stays in the caches from inflation to ids. */
    /* The open record of plain text may end in a line that turns out to be the separator. */
    MAX_OPEN_BYTES = LM_MAX_RECORD_BYTES + CHUNK_BYTES,
};

enum { END = -1, BINARY_SAMPLE_BYTES = 512, ESCAPE = 0x1b };

#define ICONV(encoding) "iconv -f " encoding " -t UTF-8"
#define MAGIC(literal) (const uint8_t *)(literal), sizeof(literal) - 1

static const char UNREADABLE[] =
    "is not Parquet or Arrow, nor JSON or UTF-8 text, raw or in one layer of gzip or zstd; leave it out, unpack it, "
    "or convert text in another encoding with " ICONV("ENCODING");

/* A byte-order mark states its encoding. The other formats here can start with enough text to pass for it. */
static const struct {
    lm_span magic;
    const char *verdict;
} SIGNATURES[] = {
    {{MAGIC("\xff\xfe\0\0")}, "is UTF-32 text; convert it with " ICONV("UTF-32")},
    {{MAGIC("\xff\xfe")}, "is UTF-16 text; convert it with " ICONV("UTF-16")},
    {{MAGIC("\xfe\xff")}, "is UTF-16 text; convert it with " ICONV("UTF-16")},
    {{MAGIC("PK\x03\x04")}, UNREADABLE},
    {{MAGIC("\x04\x22\x4d\x18")}, UNREADABLE}, /* This is lz4's magic. */
    {{MAGIC("%PDF-")}, UNREADABLE},
    {{MAGIC("version https://git-lfs")}, "is a Git LFS pointer, not the data; run git lfs pull"},
};

/* Text may have a control character, or broken UTF-8, but hardly both, and hardly many controls. */
static bool is_binary(lm_span head) {
    int64_t bytes = lm_min(head.bytes, BINARY_SAMPLE_BYTES), controls = 0, broken = 0;
    for (int64_t at = 0; at < bytes;) {
        uint8_t byte = head.data[at];
        int length = lm_utf8_check(head.data + at, head.data + head.bytes);
        controls += byte < '\t' || (byte > '\r' && byte < ESCAPE);
        broken += length < 0;
        at += lm_max(length, 1);
    }
    return controls > 8 + bytes / 16 || (controls > 0 && broken > bytes / 16);
}

static lm_span after_space(lm_span text, int64_t at) {
    while (at < text.bytes && text.data[at] && strchr(" \t\r\n", text.data[at]))
        at++;
    return lm_span_part(text, lm_min(at, text.bytes), text.bytes);
}

static int first_byte(lm_span text) {
    return text.bytes > 0 ? text.data[0] : END;
}

/* JSON read as plain text would give wrong documents without a word, so a doubt goes to JSON, which fails aloud. */
static lm_input_form form_of(lm_span text, lm_named_kind named) {
    int first = first_byte(text), second = first_byte(after_space(text, 1));
    if (first == END || (first == '{' && second == '"')) return LM_FORM_JSON_LINES;
    if (first == '[' && second == '{') return LM_FORM_JSON_ARRAY;
    if (named == LM_NAMED_TEXT) return LM_FORM_TEXT;
    if (first == '[' && (named == LM_NAMED_JSON || second == '"' || second == '[' || second == ']'))
        return LM_FORM_JSON_ARRAY;
    if (first == '{' || named == LM_NAMED_JSON) return LM_FORM_JSON_LINES;
    const uint8_t *newline = memchr(text.data, '\n', (size_t)text.bytes);
    bool record_follows = newline && lm_span_starts_with(after_space(text, newline - text.data), lm_span_of("{\""));
    return record_follows ? LM_FORM_JSON_LINES : LM_FORM_TEXT;
}

/* This says why the file cannot be read, or gives NULL. `head` is the start of the content, decompressed. *form is the
 * reading's, unless that is LM_FORM_AUTO. A file that passes may still hold a broken record. */
static const char *verdict_on(lm_input_form *form, lm_span head, lm_named_kind named, const lm_reading *reading) {
    for (int i = 0; i < LM_COUNT_OF(SIGNATURES); i++)
        if (lm_span_starts_with(head, SIGNATURES[i].magic)) return SIGNATURES[i].verdict;
    lm_span text = after_space(head, lm_span_starts_with(head, lm_span_of("\xef\xbb\xbf")) ? 3 : 0);
    *form = reading->format == LM_FORM_AUTO ? form_of(text, named) : reading->format;
    if (named == LM_NAMED_ROWS && reading->format == LM_FORM_AUTO)
        return "is not the Parquet or Arrow that its name says; download it again, or give --format";
    /* In JSON that starts well, a damaged part costs only its records. */
    bool starts_well = (first_byte(text) == '{' || first_byte(text) == '[') && first_byte(after_space(text, 1)) != 0;
    if ((*form == LM_FORM_TEXT || !starts_well) && is_binary(head)) return UNREADABLE;
    bool is_table = reading->format == LM_FORM_AUTO && *form == LM_FORM_TEXT && named == LM_NAMED_TABLE;
    return is_table && !reading->wants_json ? "is a table of text; export it as Parquet or JSON Lines, as with "
                                              "datasets' to_parquet(), or give --format text"
                                            : NULL;
}

static lm_status read_more(lm_reader *reader, lm_text *out, int64_t bytes, lm_error *err) {
    LM_TRY(lm_source_read(&reader->state, reader->source, out, bytes, err));
    if (reader->state == LM_SOURCE_CUT) reader->cut = *err;
    return LM_OK;
}

/* In plain text, CRLF and CR become LF, from byte `first` on. */
static void unify_line_ends(lm_reader *reader, lm_text *text, int64_t first) {
    uint8_t *out = text->data + first, *end = text->data + text->bytes;
    if (reader->framer.form != LM_FORM_TEXT || (!reader->after_return && !memchr(out, '\r', (size_t)(end - out))))
        return;
    bool after_return = reader->after_return;
    for (const uint8_t *in = out; in < end; in++) {
        uint8_t byte = *in;
        *out = byte == '\r' ? '\n' : byte;
        out += !(after_return && byte == '\n');
        after_return = byte == '\r';
    }
    reader->after_return = after_return;
    text->bytes = out - text->data;
}

/* An Arrow stream reads through this from a pipe, gzip or zstd, starting with the head that is in the carry. */
static int64_t feed_stream(void *context, void *out, int64_t bytes) {
    lm_reader *reader = context;
    lm_text *carry = &reader->carry;
    int64_t done = 0;
    while (done < bytes) {
        if (reader->carry_used == carry->bytes) {
            if (reader->source_status || reader->state != LM_SOURCE_GOES_ON) break;
            reader->carry_used = carry->bytes = 0;
            reader->source_status = lm_source_read(&reader->state, reader->source, carry, CHUNK_BYTES, &reader->cut);
        }
        int64_t part = lm_min(bytes - done, carry->bytes - reader->carry_used);
        memcpy((uint8_t *)out + done, carry->data + reader->carry_used, (size_t)part);
        reader->carry_used += part;
        done += part;
    }
    return done;
}

/* Damage to the gzip or zstd around an Arrow stream explains whatever the stream made of it. */
static lm_status blame_source(const lm_reader *reader, lm_status status, lm_error *err) {
    if (!reader->source_status) return status;
    *err = reader->cut;
    return reader->source_status;
}

static lm_status open_table(lm_reader *reader, lm_table_format format, lm_error *err) {
    const lm_reading *reading = reader->reading;
    const char *path = strcmp(reader->path, "-") == 0 ? "/dev/stdin" : reader->path;
    lm_table_request request = {path, reading->wants_json ? LM_ROWS_AS_JSON : LM_ROWS_OF_TEXT, reading->text_field,
                                "name the documents' column with --text_field", .allows_cut = reading->skip_bad};
    reader->framer.form = LM_FORM_ROWS;
    if (lm_table_format_of_file(path) != LM_NOT_A_TABLE) {
        lm_source_close(reader->source);
        reader->source = NULL;
        reader->table_bytes = lm_file_bytes(path);
    } else if (format == LM_ARROW_STREAM) {
        request.path = reader->name;
        request.read = feed_stream;
        request.context = reader;
    } else {
        return lm_refuse(err, "%s: byte 0: the file is %s, which is read from its end; %s", reader->name,
                         lm_table_format_name(format),
                         lm_source_compression(reader->source) ? "unpack it first"
                                                               : "name the file in place of a pipe");
    }
    return blame_source(reader, lm_table_open(&reader->table, &request, err), err);
}

/* A row counts with its frame, so that empty rows fill a chunk too. */
static lm_status read_rows(lm_chunk *chunk, lm_reader *reader, lm_error *err) {
    while (chunk->bytes.bytes + chunk->frame_count * (int64_t)sizeof(lm_frame) < CHUNK_BYTES) {
        lm_table_row row;
        lm_status status = lm_table_next(&row, &reader->table, err);
        if (reader->source_status || (status && !row.is_cut)) return blame_source(reader, status, err);
        reader->groups_read = row.is_cut ? (double)reader->table.groups : row.groups_read;
        chunk->is_last = row.is_end || row.is_cut;
        chunk->is_cut = row.is_cut || (row.is_end && reader->state == LM_SOURCE_CUT);
        if (chunk->is_cut) chunk->cut = reader->state == LM_SOURCE_CUT ? reader->cut : *err;
        if (chunk->is_last) break;
        chunk->frames = lm_grow(chunk->frames, &chunk->frame_capacity, chunk->frame_count + 1, sizeof *chunk->frames);
        chunk->frames[chunk->frame_count++] = (lm_frame){chunk->bytes.bytes, row.count, row.number, 1, row.is_null};
        if (row.count > 0 && row.count <= LM_MAX_RECORD_BYTES) lm_text_append(&chunk->bytes, row.text, row.count);
        if (!row.is_null)
            reader->row_checksum += XXH3_64bits_withSeed(row.text, (size_t)row.count, (uint64_t)row.number);
    }
    return LM_OK;
}

void lm_reader_select(lm_reader *reader, int64_t first, int64_t end) {
    lm_table_select(&reader->table, first, end);
    reader->first_group = first;
}

int64_t lm_reader_position(const lm_reader *reader) {
    if (reader->source) return lm_source_position(reader->source);
    double groups = reader->groups_read - (double)reader->first_group;
    if (groups >= (double)reader->table.groups) return reader->table_bytes;
    return (int64_t)((double)reader->table_bytes * groups / (double)reader->table.groups);
}

uint64_t lm_reader_checksum(const lm_reader *reader) {
    return reader->source ? lm_source_checksum(reader->source) : reader->row_checksum;
}

lm_status lm_reader_open(lm_reader *reader, const char *path, const lm_reading *reading, lm_error *err) {
    *reader = (lm_reader){.name = lm_source_name(path), .path = path, .reading = reading};
    lm_input_form form = LM_FORM_AUTO;
    LM_TRY(lm_source_open(&reader->source, path, err));
    LM_TRY(read_more(reader, &reader->carry, HEAD_BYTES, err));
    lm_table_format table_format = lm_table_format_of(lm_text_span(&reader->carry));
    if (table_format != LM_NOT_A_TABLE) return open_table(reader, table_format, err);
    const char *verdict = verdict_on(&form, lm_text_span(&reader->carry), lm_kind_by_name(reader->name), reading);
    if (verdict) return lm_refuse(err, "%s: byte 0: the file %s", reader->name, verdict);
    reader->framer = lm_framer_of(form, reading);
    unify_line_ends(reader, &reader->carry, 0);
    return LM_OK;
}

void lm_reader_close(lm_reader *reader) {
    lm_table_close(&reader->table);
    lm_source_close(reader->source);
    free(reader->carry.data);
    *reader = (lm_reader){0};
}

static lm_status extend(lm_chunk *chunk, lm_reader *reader, lm_error *err) {
    lm_framer *framer = &reader->framer;
    int64_t had = chunk->bytes.bytes;
    if (reader->state == LM_SOURCE_GOES_ON) LM_TRY(read_more(reader, &chunk->bytes, CHUNK_BYTES, err));
    unify_line_ends(reader, &chunk->bytes, had);
    lm_framer_scan(framer, chunk);
    if (chunk->is_cut) {
        /* The rest is read, since it may show damage, and the checksum is of the whole file. */
        for (lm_text *rest = &reader->carry; reader->reading->skip_bad && reader->state == LM_SOURCE_GOES_ON;
             rest->bytes = 0)
            LM_TRY(read_more(reader, rest, CHUNK_BYTES, err));
    } else if (reader->state == LM_SOURCE_CUT) {
        chunk->is_cut = true;
        chunk->cut = reader->cut;
    } else if (reader->state == LM_SOURCE_ENDED) {
        lm_framer_finish(framer, chunk);
    }
    chunk->is_last = chunk->is_cut || reader->state == LM_SOURCE_ENDED;
    return LM_OK;
}

/* The open record is over the limit. It ends the input at once, or else its end is sought without keeping it. */
static void abandon_record(lm_chunk *chunk, lm_reader *reader) {
    if (!reader->reading->skip_bad) {
        lm_framer_finish(&reader->framer, chunk);
        chunk->is_last = true;
    } else if (chunk->bytes.bytes > 2 * (int64_t)CHUNK_BYTES) {
        int64_t dropped = chunk->bytes.bytes - CHUNK_BYTES; /* What stays may be the start of a separator. */
        memmove(chunk->bytes.data, chunk->bytes.data + dropped, CHUNK_BYTES);
        chunk->bytes.bytes = CHUNK_BYTES;
        reader->framer.base += dropped;
    }
}

lm_status lm_reader_next(lm_chunk *chunk, lm_reader *reader, lm_error *err) {
    lm_framer *framer = &reader->framer;
    chunk->name = reader->name;
    chunk->path = reader->path;
    chunk->compression = reader->source ? lm_source_compression(reader->source) : NULL;
    chunk->form = framer->form;
    chunk->is_last = chunk->is_cut = chunk->takes_strings = false;
    chunk->bytes.bytes = chunk->frame_count = 0;
    lm_text_reserve(&chunk->bytes, 0);
    if (chunk->form == LM_FORM_ROWS) return read_rows(chunk, reader, err);
    lm_text_append(&chunk->bytes, reader->carry.data, reader->carry.bytes);
    reader->carry.bytes = 0;
    do {
        LM_TRY(extend(chunk, reader, err));
        if (!chunk->is_last && framer->at - framer->start > MAX_OPEN_BYTES) abandon_record(chunk, reader);
    } while (!chunk->is_last && framer->start <= framer->base);
    if (chunk->is_last) return LM_OK;

    int64_t used = framer->start - framer->base;
    lm_text_append(&reader->carry, chunk->bytes.data + used, chunk->bytes.bytes - used);
    framer->base = framer->start;
    return LM_OK;
}
