#include "common/text/decoders.h"

#include <ctype.h>
#include <stdlib.h>

#include "common/formats/byte_tokenizer.h"
#include "common/text/unicode/utf8.h"

enum { REPLACEMENT_CHARACTER = 0xfffd };

typedef struct step step;
typedef void step_function(lm_text_list *out, lm_search *search, const step *self, const lm_text_list *in);

struct step {
    step_function *run;
    lm_metaspace_settings metaspace;
    lm_pattern *pattern;
    lm_setting content;
    int32_t leading, trailing; /* Strip takes at most this many characters. */
};

struct lm_decoder {
    step steps[LM_MAX_STEPS];
    int count;
};

void lm_text_list_close(lm_text_list *list) {
    list->ends = lm_grow(list->ends, &list->capacity, list->count + 1, sizeof *list->ends);
    list->ends[list->count++] = lm_text_span(&list->joined).bytes;
}

void lm_text_list_free(lm_text_list *list) {
    free(list->joined.data);
    free(list->ends);
    *list = (lm_text_list){0};
}

static lm_span text_at(const lm_text_list *list, int64_t index) {
    int64_t start = index > 0 ? list->ends[index - 1] : 0;
    return (lm_span){list->joined.data + start, list->ends[index] - start};
}

/* Fuse joins the texts with nothing between them. Without a decoder, the library puts a space there. */
static void join(lm_text_list *out, lm_search *search, const step *self, const lm_text_list *in) {
    (void)search;
    for (int64_t i = 0; i < in->count; i++) {
        if (i > 0) lm_text_append_span(&out->joined, lm_setting_span(&self->content));
        lm_text_append_span(&out->joined, text_at(in, i));
    }
    lm_text_list_close(out);
}

/* A text with a character that stands for no byte, such as an added token's, stays as it is. */
static void append_bytes_of(lm_text *bytes, lm_span text) {
    uint8_t *buffer = lm_text_reserve(bytes, text.bytes);
    for (int64_t at = 0; at < text.bytes; at += lm_utf8_length(text.data[at])) {
        int byte = lm_byte_level_byte(lm_utf8_decode(text.data + at));
        if (byte < 0) {
            lm_text_append_span(bytes, text);
            return;
        }
        *buffer++ = (uint8_t)byte;
    }
    bytes->bytes = buffer - bytes->data;
}

static void byte_level(lm_text_list *out, lm_search *search, const step *self, const lm_text_list *in) {
    (void)search, (void)self;
    lm_text bytes = {0};
    for (int64_t i = 0; i < in->count; i++)
        append_bytes_of(&bytes, text_at(in, i));
    for (int64_t at = 0, length; at < bytes.bytes; at += llabs(length)) {
        length = lm_utf8_check(bytes.data + at, bytes.data + bytes.bytes);
        lm_text_append_point(&out->joined, length > 0 ? lm_utf8_decode(bytes.data + at) : REPLACEMENT_CHARACTER);
    }
    lm_text_list_close(out);
    free(bytes.data);
}

/* This returns the byte of <0xNN>, or -1. */
static int fallback_byte(lm_span text) {
    bool fits = text.bytes == 6 && lm_span_starts_with(text, lm_span_of("<0x")) && isxdigit(text.data[3]) &&
                isxdigit(text.data[4]) && text.data[5] == '>';
    return fits ? (int)strtol((const char *)text.data + 3, NULL, 16) : -1;
}

/* One broken sequence spoils the whole run. */
static void flush_bytes(lm_text_list *out, lm_text *run) {
    bool valid = true;
    for (int64_t at = 0, length; valid && at < run->bytes; at += length)
        valid = (length = lm_utf8_check(run->data + at, run->data + run->bytes)) > 0;
    if (valid && run->bytes > 0) {
        lm_text_append_span(&out->joined, lm_text_span(run));
        lm_text_list_close(out);
    }
    for (int64_t i = 0; !valid && i < run->bytes; i++) {
        lm_text_append_point(&out->joined, REPLACEMENT_CHARACTER);
        lm_text_list_close(out);
    }
    run->bytes = 0;
}

static void byte_fallback(lm_text_list *out, lm_search *search, const step *self, const lm_text_list *in) {
    (void)search, (void)self;
    lm_text run = {0};
    for (int64_t i = 0; i < in->count; i++) {
        int byte = fallback_byte(text_at(in, i));
        if (byte >= 0) {
            lm_text_append(&run, &(uint8_t){(uint8_t)byte}, 1);
            continue;
        }
        flush_bytes(out, &run);
        lm_text_append_span(&out->joined, text_at(in, i));
        lm_text_list_close(out);
    }
    flush_bytes(out, &run);
    free(run.data);
}

/* The first token loses all its marks. */
static void metaspace(lm_text_list *out, lm_search *search, const step *self, const lm_text_list *in) {
    (void)search;
    int32_t mark = lm_utf8_decode(self->metaspace.mark.data);
    for (int64_t i = 0; i < in->count; i++) {
        lm_span text = text_at(in, i);
        bool keeps_spaces = i > 0 || self->metaspace.scheme == LM_PREPEND_NEVER;
        for (int64_t at = 0; at < text.bytes; at += lm_utf8_length(text.data[at])) {
            int32_t point = lm_utf8_decode(text.data + at);
            if (point != mark || keeps_spaces) lm_text_append_point(&out->joined, point == mark ? ' ' : point);
        }
        lm_text_list_close(out);
    }
}

static void replace(lm_text_list *out, lm_search *search, const step *self, const lm_text_list *in) {
    for (int64_t i = 0; i < in->count; i++) {
        lm_pattern_replace(&out->joined, search, self->pattern, text_at(in, i), lm_setting_span(&self->content));
        lm_text_list_close(out);
    }
}

static void strip(lm_text_list *out, lm_search *search, const step *self, const lm_text_list *in) {
    (void)search;
    lm_span content = lm_setting_span(&self->content);
    for (int64_t i = 0; i < in->count; i++) {
        lm_span text = text_at(in, i);
        for (int32_t taken = 0; taken < self->leading && lm_span_starts_with(text, content); taken++)
            text = lm_span_part(text, content.bytes, text.bytes);
        for (int32_t taken = 0; taken < self->trailing && text.bytes >= content.bytes; taken++) {
            if (!lm_spans_equal(lm_span_part(text, text.bytes - content.bytes, text.bytes), content)) break;
            text.bytes -= content.bytes;
        }
        lm_text_append_span(&out->joined, text);
        lm_text_list_close(out);
    }
}

static lm_status load_step(step *self, const json_t *json, lm_error *err) {
    static const struct {
        const char *type;
        step_function *run;
    } kinds[] = {{"ByteLevel", byte_level},
                 {"ByteFallback", byte_fallback},
                 {"Fuse", join},
                 {"Metaspace", metaspace},
                 {"Replace", replace},
                 {"Strip", strip}};
    for (int i = 0; i < LM_COUNT_OF(kinds); i++)
        if (lm_component_is(json, kinds[i].type)) self->run = kinds[i].run;
    if (self->run == metaspace) return lm_read_metaspace(&self->metaspace, json, err);
    if (self->run == replace) {
        LM_TRY(lm_read_text_setting(&self->content, json, "content", err));
        return lm_read_pattern_setting(&self->pattern, json, err);
    }
    if (self->run == strip) {
        self->leading = lm_tokenizer_json_id(json_object_get(json, "start"));
        self->trailing = lm_tokenizer_json_id(json_object_get(json, "stop"));
        return lm_read_character_setting(&self->content, json, "content", err);
    }
    return self->run ? LM_OK : lm_refuse(err, "%s " LM_UNSUPPORTED, lm_component_type(json));
}

lm_status lm_decoder_load(lm_decoder **decoder, json_t *json, lm_error *err) {
    lm_decoder *made = lm_alloc(1, sizeof *made);
    lm_component_list steps;
    lm_status status = lm_list_components(&steps, json, "decoders", err);
    for (; !status && made->count < steps.count; made->count++)
        status = load_step(&made->steps[made->count], steps.items[made->count], err);
    if (!json || json_is_null(json)) made->steps[made->count++] = (step){join, .content = {" ", 1}};
    if (status) lm_decoder_free(made);
    *decoder = status ? NULL : made;
    return status;
}

void lm_decoder_free(lm_decoder *decoder) {
    if (!decoder) return;
    for (int i = 0; i < decoder->count; i++)
        lm_pattern_free(decoder->steps[i].pattern);
    free(decoder);
}

lm_status lm_decoder_run(lm_text_list *texts, const lm_decoder *decoder, lm_error *err) {
    const int64_t bytes_at_first = texts->joined.bytes;
    lm_search search = {0};
    lm_status status = LM_OK;
    for (const step *self = decoder->steps; !status && self < decoder->steps + decoder->count; self++) {
        lm_text_list out = {0};
        self->run(&out, &search, self, texts);
        lm_text_list_free(texts);
        *texts = out;
        if (search.gave_up) status = lm_refuse(err, LM_MATCHER_GAVE_UP "; decode fewer ids at once");
        if (lm_is_overgrown(out.joined.bytes, bytes_at_first))
            status = lm_refuse(err, LM_OVERGROWN "; mend its decoder");
    }
    lm_search_free(&search);
    return status;
}
