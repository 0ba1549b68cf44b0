#include "common/documents/framer.h"

#include <inttypes.h>

#include "common/documents/plain_run.h"

lm_framer lm_framer_of(lm_input_form form, const lm_reading *reading) {
    lm_framer framer = {.form = form, .line = 1, .start_line = 1, .start_column = 1};
    if (form != LM_FORM_TEXT) return framer;
    framer.split = reading->separator ? LM_SPLIT_PARAGRAPH : reading->split;
    framer.separator = reading->separator ? reading->separator : "";
    return framer;
}

static int64_t chunk_end(const lm_framer *f, const lm_chunk *chunk) {
    return f->base + chunk->bytes.bytes;
}

static void open_record(lm_framer *f) {
    f->start = f->at;
    f->start_line = f->line;
    f->start_column = f->at - f->line_start + 1;
}

static void close_record(const lm_framer *f, lm_chunk *chunk, int64_t end) {
    chunk->frames = lm_grow(chunk->frames, &chunk->frame_capacity, chunk->frame_count + 1, sizeof *chunk->frames);
    chunk->frames[chunk->frame_count++] =
        (lm_frame){f->start - f->base, end - f->start, f->start_line, f->start_column};
}

static void pass_newline(lm_framer *f) {
    f->line_start = ++f->at;
    f->line++;
}

/* This tells whether the line that ends at f->at holds just the separator, and perhaps blanks. */
static bool line_separates(const lm_framer *f, const lm_chunk *chunk) {
    if (f->split == LM_SPLIT_FILE || f->line_start < f->base) return false;
    const uint8_t *first = chunk->bytes.data + (f->line_start - f->base), *end = first + (f->at - f->line_start);
    if (end - first >= 3 && memcmp(first, "\xef\xbb\xbf", 3) == 0) first += 3;
    size_t bytes = strlen(f->separator);
    if ((size_t)(end - first) < bytes || memcmp(first, f->separator, bytes) != 0) return false;
    for (first += bytes; first < end; first++)
        if (*first != ' ' && *first != '\t') return false;
    return true;
}

static void end_line(lm_framer *f, lm_chunk *chunk) {
    bool ends_record = f->split == LM_SPLIT_LINE || line_separates(f, chunk);
    int64_t end = f->split == LM_SPLIT_LINE ? f->at : f->line_start;
    if (ends_record && end > f->start) close_record(f, chunk, end);
    pass_newline(f);
    if (ends_record) open_record(f);
}

static void scan_lines(lm_framer *f, lm_chunk *chunk) {
    const uint8_t *data = chunk->bytes.data, *newline;
    int64_t end = chunk_end(f, chunk);
    while ((newline = memchr(data + (f->at - f->base), '\n', (size_t)(end - f->at)))) {
        f->at = f->base + (newline - data);
        end_line(f, chunk);
    }
    f->at = end;
}

static void cut_array(const lm_framer *f, lm_chunk *chunk, const char *message) {
    chunk->is_cut = true;
    lm_error_set(&chunk->cut, "%s: line %" PRId64 ", column %" PRId64 ": %s", chunk->name, f->line,
                 f->at - f->line_start + 1, message);
}

static void step_in_element(lm_framer *f, lm_chunk *chunk, uint8_t byte) {
    if (byte == '"') {
        f->state = LM_IN_STRING;
    } else if (byte == '{' || byte == '[') {
        f->depth++;
    } else if (f->depth > 0) {
        f->depth -= byte == '}' || byte == ']';
    } else if (byte == ',' || byte == ']') {
        close_record(f, chunk, f->at);
        f->state = byte == ',' ? LM_BEFORE_ELEMENT : LM_OUTSIDE_ARRAY;
    }
}

/* This takes a byte that is no white space. Arrays may follow one another, and have a comma after their last
 * element. */
static void step(lm_framer *f, lm_chunk *chunk, uint8_t byte) {
    switch (f->state) {
    case LM_OUTSIDE_ARRAY:
        if (byte == '[') f->state = LM_BEFORE_ELEMENT;
        if (byte != '[' && byte != 0xef && byte != 0xbb && byte != 0xbf) /* Those three bytes are a byte-order mark. */
            cut_array(
                f, chunk,
                "this is outside any JSON array; remove it, or put each record on a line of its own, with no array");
        break;
    case LM_BEFORE_ELEMENT:
        f->state = byte == ']' ? LM_OUTSIDE_ARRAY : LM_IN_ELEMENT;
        if (byte == ']') break;
        if (!f->first_element) f->first_element = byte;
        open_record(f);
        step_in_element(f, chunk, byte);
        break;
    case LM_IN_ELEMENT: step_in_element(f, chunk, byte); break;
    case LM_IN_STRING:
        if (byte == '"') f->state = LM_IN_ELEMENT;
        f->at += byte == '\\'; /* This may pass the chunk's end. */
        break;
    }
}

static void scan_array(lm_framer *f, lm_chunk *chunk) {
    const uint8_t *data = chunk->bytes.data, *end = data + chunk->bytes.bytes;
    while (f->at < chunk_end(f, chunk) && !chunk->is_cut) {
        const uint8_t *at = data + (f->at - f->base);
        if (f->state == LM_IN_STRING) at = lm_plain_run_end(at, end, false);
        f->at = f->base + (at - data);
        if (at == end) break;
        if (*at == '\n') {
            /* No valid string spans lines, so a stray quote spoils only its own. */
            if (f->state == LM_IN_STRING) f->state = LM_IN_ELEMENT;
            pass_newline(f);
        } else {
            if (*at != ' ' && *at != '\t' && *at != '\r') step(f, chunk, *at);
            f->at++;
        }
    }
    if (f->state < LM_IN_ELEMENT) open_record(f);
    chunk->takes_strings = f->first_element == '"';
}

void lm_framer_scan(lm_framer *framer, lm_chunk *chunk) {
    if (framer->form == LM_FORM_JSON_ARRAY)
        scan_array(framer, chunk);
    else
        scan_lines(framer, chunk);
}

void lm_framer_finish(lm_framer *framer, lm_chunk *chunk) {
    int64_t end = framer->at = chunk_end(framer, chunk);
    if (framer->form != LM_FORM_JSON_ARRAY) end_line(framer, chunk);
    if (framer->start < end) close_record(framer, chunk, end);
    if (framer->state != LM_OUTSIDE_ARRAY)
        cut_array(framer, chunk, "the JSON array has no closing ']'; copy the file again if it was cut short");
}
