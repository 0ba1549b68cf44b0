/* These growing buffers hold text and token ids. Text carries its length, so NUL is a character like any other. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "common/base/memory.h"

/* Scanners load whole blocks, so this many bytes after the end of a text buffer can be read. They mean nothing. */
enum { LM_TEXT_SLACK = 64 };

typedef struct {
    const uint8_t *data;
    int64_t bytes;
} lm_span;

/* An lm_text and an lm_ids start zeroed, and the owner frees their `data`. */
typedef struct {
    uint8_t *data;
    int64_t bytes, capacity;
} lm_text;

typedef struct {
    int32_t *data;
    int64_t count, capacity;
} lm_ids;

/* This returns where the next `bytes` bytes can be written. The caller then raises text->bytes. */
static inline uint8_t *lm_text_reserve(lm_text *text, int64_t bytes) {
    int64_t needed = text->bytes + bytes + LM_TEXT_SLACK;
    if (!text->data || needed > text->capacity) text->data = lm_grow(text->data, &text->capacity, needed, 1);
    return text->data + text->bytes;
}

static inline void lm_text_append(lm_text *text, const void *data, int64_t bytes) {
    memcpy(lm_text_reserve(text, bytes), data, (size_t)bytes);
    text->bytes += bytes;
}

static inline void lm_text_append_span(lm_text *text, lm_span span) {
    lm_text_append(text, span.data, span.bytes);
}

static inline lm_span lm_text_span(lm_text *text) {
    lm_text_reserve(text, 0);
    return (lm_span){text->data, text->bytes};
}

static inline lm_span lm_span_part(lm_span span, int64_t start, int64_t end) {
    return (lm_span){span.data + start, end - start};
}

static inline lm_span lm_span_of(const char *text) {
    return (lm_span){(const uint8_t *)text, (int64_t)strlen(text)};
}

static inline bool lm_span_starts_with(lm_span span, lm_span start) {
    return span.bytes >= start.bytes && memcmp(span.data, start.data, (size_t)start.bytes) == 0;
}

static inline bool lm_spans_equal(lm_span a, lm_span b) {
    return a.bytes == b.bytes && lm_span_starts_with(a, b);
}

static inline int32_t *lm_ids_reserve(lm_ids *ids, int64_t count) {
    int64_t needed = ids->count + count;
    if (!ids->data || needed > ids->capacity) ids->data = lm_grow(ids->data, &ids->capacity, needed, sizeof(int32_t));
    return ids->data + ids->count;
}

static inline void lm_ids_push(lm_ids *ids, int32_t id) {
    *lm_ids_reserve(ids, 1) = id;
    ids->count++;
}
