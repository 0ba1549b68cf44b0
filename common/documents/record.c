#include "common/documents/record.h"

#include "common/documents/plain_run.h"
#include "common/text/unicode/utf8.h"

enum { END = -1, REPLACEMENT_CHARACTER = 0xfffd, MAX_SUGGESTED_KEY = 64 };

typedef struct {
    int64_t count, foreign;
    const uint8_t *first;
    int64_t sound_from; /* The text has had no repair from this offset on. */
} repairs;

typedef struct {
    const uint8_t *start, *at, *end;
    lm_record *record;
    const uint8_t *field_value; /* It is NULL until the field is seen. */
    repairs field_repairs;
    lm_span likely_key; /* This is the key of the longest other string at the top level, as it is spelt. */
    int64_t likely_bytes;
    int depth;
    char *closers; /* It has '}' or ']' for each open container. */
    lm_error *err;
} scanner;

static int peek(const scanner *s) {
    return s->at < s->end ? *s->at : END;
}

static bool take(scanner *s, int byte) {
    bool there = peek(s) == byte;
    s->at += there;
    return there;
}

static bool take_word(scanner *s, const char *word) {
    size_t bytes = strlen(word);
    bool there = (size_t)(s->end - s->at) >= bytes && memcmp(s->at, word, bytes) == 0;
    if (there) s->at += bytes;
    return there;
}

static void skip_space(scanner *s) {
    while (peek(s) == ' ' || peek(s) == '\t' || peek(s) == '\r' || peek(s) == '\n')
        s->at++;
}

static lm_status refuse_at(const scanner *s, const uint8_t *at, const char *message) {
    s->record->fault = at - s->start;
    return lm_refuse(s->err, "%s", message);
}

static lm_status broken(const scanner *s, const char *cause) {
    s->record->fault = s->at - s->start;
    if (s->at < s->end) return lm_refuse(s->err, "not valid JSON: %s; mend or remove the record", cause);
    if (s->record->in_array)
        return lm_refuse(s->err, "not valid JSON: the record is not closed; copy the file again if it was cut short");
    return lm_refuse(s->err, "not valid JSON: the line ends inside its record; copy the file again if it was cut "
                             "short, or put each record on one line, as with jq -c");
}

/* This moves over valid UTF-8, to the next quote, backslash, control or broken sequence. */
static void skip_plain(scanner *s) {
    const uint8_t *at = s->at;
    for (int length = 1; length > 0;) {
        at = lm_plain_run_end(at, s->end, true);
        if (at == s->end || *at < 0x80) break;
        while (at < s->end && *at >= 0x80 && (length = lm_utf8_check(at, s->end)) > 0)
            at += length;
    }
    s->at = at;
}

/* This returns -1 unless four hexadecimal digits follow. */
static int32_t take_code_unit(scanner *s) {
    int32_t unit = 0;
    for (int i = 0; i < 4; i++, s->at++) {
        int byte = peek(s), letter = byte | 0x20;
        if (byte >= '0' && byte <= '9')
            unit = unit * 16 + byte - '0';
        else if (letter >= 'a' && letter <= 'f')
            unit = unit * 16 + letter - 'a' + 10;
        else
            return -1;
    }
    return unit;
}

static bool is_surrogate(int32_t point) {
    return point >= 0xd800 && point < 0xe000;
}

/* This reads what follows a backslash, and returns the code point, which may be a lone surrogate, or -1. */
static int32_t take_escape(scanner *s) {
    static const char meanings[UINT8_MAX + 1] = {
        ['"'] = '"', ['\\'] = '\\', ['/'] = '/', ['b'] = '\b', ['f'] = '\f', ['n'] = '\n', ['r'] = '\r', ['t'] = '\t'};
    if (s->at < s->end && meanings[*s->at]) return meanings[*s->at++];
    if (!take(s, 'u')) return -1;
    int32_t high = take_code_unit(s);
    if (high < 0xd800 || high >= 0xdc00) return high;
    const uint8_t *after_high = s->at;
    int32_t low = take_word(s, "\\u") ? take_code_unit(s) : -1;
    if (low >= 0xdc00 && low < 0xe000) return 0x10000 + (high - 0xd800) * 0x400 + (low - 0xdc00);
    s->at = after_high;
    return high;
}

static void put_replacement(lm_text *out, repairs *made, const uint8_t *at) {
    if (made->count++ == 0) made->first = at;
    made->foreign += lm_ascii_end(lm_text_span(out), made->sound_from) == out->bytes;
    lm_text_append_point(out, REPLACEMENT_CHARACTER);
    made->sound_from = out->bytes;
}

/* This appends to the record's text up to the next quote, backslash or control. */
static void copy_plain(scanner *s, repairs *made) {
    for (;;) {
        const uint8_t *first = s->at;
        skip_plain(s);
        lm_text_append(&s->record->text, first, s->at - first);
        if (peek(s) < 0x80) return;
        put_replacement(&s->record->text, made, s->at);
        s->at -= lm_utf8_check(s->at, s->end);
    }
}

/* This appends the string whose opening quote was just read to the record's text. */
static lm_status read_string(scanner *s, repairs *made) {
    for (;;) {
        if (peek(s) != '\\') copy_plain(s, made);
        if (take(s, '"')) return LM_OK;
        const uint8_t *escape = s->at;
        if (!take(s, '\\')) return broken(s, "a control character in a string must be escaped");
        int32_t point = take_escape(s);
        if (point < 0) return broken(s, "a bad escape");
        if (is_surrogate(point))
            put_replacement(&s->record->text, made, escape);
        else
            lm_text_append_point(&s->record->text, point);
    }
}

/* This reads a string into the free space after the text, and leaves the text as it was. */
static lm_status pass_string(scanner *s, bool *is_field) {
    lm_text *text = &s->record->text;
    int64_t kept = text->bytes;
    LM_TRY(read_string(s, &(repairs){.sound_from = kept}));
    size_t bytes = (size_t)(text->bytes - kept);
    *is_field = bytes == strlen(s->record->field) && memcmp(text->data + kept, s->record->field, bytes) == 0;
    text->bytes = kept;
    return LM_OK;
}

static bool take_digits(scanner *s) {
    const uint8_t *first = s->at;
    while (peek(s) >= '0' && peek(s) <= '9')
        s->at++;
    return s->at > first;
}

static bool take_number(scanner *s) {
    take(s, '-');
    if (!take(s, '0') && !take_digits(s)) return false;
    if (take(s, '.') && !take_digits(s)) return false;
    if (!take(s, 'e') && !take(s, 'E')) return true;
    if (!take(s, '+')) take(s, '-');
    return take_digits(s);
}

static lm_status pass_scalar(scanner *s) {
    /* The last three are not JSON, but Python writes them. */
    static const char *const words[] = {"null", "true", "false", "NaN", "Infinity", "-Infinity"};
    bool unused;
    if (take(s, '"')) return pass_string(s, &unused);
    for (int i = 0; i < LM_COUNT_OF(words); i++)
        if (peek(s) == words[i][0] && take_word(s, words[i])) return LM_OK;
    return take_number(s) ? LM_OK : broken(s, "expected a value");
}

static lm_status open_container(scanner *s) {
    if (s->depth == LM_MAX_RECORD_DEPTH) {
        s->record->fault = s->at - s->start;
        return lm_refuse(s->err, "nested deeper than the limit of %d; flatten or remove the record",
                         LM_MAX_RECORD_DEPTH);
    }
    s->closers[s->depth++] = *s->at++ == '{' ? '}' : ']';
    return LM_OK;
}

/* A container is only opened. */
static lm_status pass_value(scanner *s) {
    return peek(s) == '{' || peek(s) == '[' ? open_container(s) : pass_scalar(s);
}

static lm_status read_field(scanner *s) {
    s->field_value = s->at;
    s->field_repairs = (repairs){0};
    s->record->text.bytes = 0;
    return take(s, '"') ? read_string(s, &s->field_repairs) : pass_value(s);
}

static lm_status read_member(scanner *s) {
    bool is_field;
    if (!take(s, '"')) return broken(s, "expected a key in double quotes");
    lm_span key = {s->at};
    LM_TRY(pass_string(s, &is_field));
    key.bytes = s->at - key.data - 1;
    skip_space(s);
    if (!take(s, ':')) return broken(s, "expected ':'");
    skip_space(s);
    if (s->depth > 1) return pass_value(s);
    if (is_field) return read_field(s);

    const uint8_t *value = s->at;
    LM_TRY(pass_value(s));
    if (*value == '"' && s->at - value > s->likely_bytes && key.bytes <= MAX_SUGGESTED_KEY) {
        s->likely_key = key;
        s->likely_bytes = s->at - value;
    }
    return LM_OK;
}

static lm_status read_object(scanner *s) {
    LM_TRY(open_container(s));
    for (bool just_opened = true; s->depth > 0;) {
        int depth = s->depth;
        skip_space(s);
        if (take(s, s->closers[depth - 1])) {
            s->depth--;
        } else {
            if (!just_opened && !take(s, ',')) return broken(s, "expected ',' or a closing bracket");
            skip_space(s);
            LM_TRY(s->closers[depth - 1] == '}' ? read_member(s) : pass_value(s));
        }
        just_opened = s->depth > depth;
    }
    return LM_OK;
}

static lm_status check_field(const scanner *s) {
    const char *field = s->record->field;
    if (s->field_value && *s->field_value == '"') return LM_OK;
    if (s->field_value) {
        s->record->fault = s->field_value - s->start;
        return lm_refuse(s->err, "\"%s\" is not a string; mend or remove the record", field);
    }
    if (!s->likely_bytes)
        return lm_refuse(s->err, "the record has no \"%s\" key; name the document's key with --text_field", field);
    return lm_refuse(s->err,
                     "the record has no \"%s\" key; name the document's key, perhaps \"%.*s\", with --text_field",
                     field, (int)s->likely_key.bytes, (const char *)s->likely_key.data);
}

static lm_status count_repairs(const scanner *s) {
    s->record->replaced = s->field_repairs.count;
    s->record->foreign = s->field_repairs.foreign;
    s->record->first_repair = s->field_repairs.first;
    if (!s->record->strict || s->field_repairs.count == 0) return LM_OK;
    return refuse_at(s, s->field_repairs.first,
                     *s->field_repairs.first == '\\'
                         ? "a lone surrogate; mend the text, or drop --strict to make it U+FFFD"
                         : "invalid UTF-8; convert the file with iconv, or drop --strict to make it U+FFFD");
}

static scanner start_scanning(lm_record *record, lm_span bytes, lm_error *err) {
    record->text.bytes = record->replaced = record->foreign = record->fault = 0;
    lm_text_reserve(&record->text, 0);
    return (scanner){bytes.data, bytes.data, bytes.data + bytes.bytes, record, .err = err};
}

lm_status lm_record_scan(lm_record *record, lm_span json, lm_error *err) {
    char closers[LM_MAX_RECORD_DEPTH];
    scanner s = start_scanning(record, json, err);
    s.closers = closers;
    take_word(&s, "\xef\xbb\xbf"); /* Any line may have a byte-order mark, since files get concatenated. */
    skip_space(&s);
    record->blank = s.at == s.end && !record->in_array;
    if (record->blank) return LM_OK;

    bool is_string = record->takes_string && peek(&s) == '"';
    if (!is_string && peek(&s) != '{')
        return refuse_at(&s, s.at,
                         "not a JSON object; mend or remove the record, download the file again if it is an error "
                         "page, or give --format text for plain text");
    LM_TRY(is_string ? read_field(&s) : read_object(&s));
    skip_space(&s);
    if (s.at < s.end)
        return refuse_at(&s, s.at,
                         record->in_array ? "more follows the JSON record; put a comma between records"
                                          : "more follows the JSON record; end each record with a line feed");
    LM_TRY(check_field(&s));
    return count_repairs(&s);
}

static int64_t valid_utf8_end(lm_span text) {
    int64_t at = 0;
    for (int length = 1; length > 0 && (at = lm_ascii_end(text, at)) < text.bytes;)
        while (at < text.bytes && text.data[at] >= 0x80 &&
               (length = lm_utf8_check(text.data + at, text.data + text.bytes)) > 0)
            at += length;
    return at;
}

lm_status lm_decode_plain_text(lm_record *record, lm_span bytes, lm_error *err) {
    scanner s = start_scanning(record, bytes, err);
    record->blank = bytes.bytes == 0;
    s.at += valid_utf8_end(bytes);
    lm_text_append(&record->text, bytes.data, s.at - bytes.data);
    for (copy_plain(&s, &s.field_repairs); s.at < s.end; copy_plain(&s, &s.field_repairs))
        lm_text_append_point(&record->text, *s.at++);
    return count_repairs(&s);
}
