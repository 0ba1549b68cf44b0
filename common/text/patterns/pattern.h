/* PCRE2 runs a tokenizer's patterns. It sees one byte for each character, so it is fast on any script, and the version
 * of Unicode that it was built with plays no part. */
#pragma once

#include "common/base/buffers.h"

enum { LM_MAX_PATTERN_BYTES = 4096 };

/* A pattern is read-only once it is made. */
typedef struct lm_pattern lm_pattern;

/* The message is the name of what is not supported. */
LM_CHECKED lm_status lm_pattern_compile(lm_pattern **pattern, lm_span source, bool is_regex, lm_error *err);
void lm_pattern_free(lm_pattern *pattern);

/* This is one thread's search through a text. It starts zeroed, and keeps its memory from one search to the next. */
typedef struct {
    int64_t start, end; /* The match has these bytes. */
    bool gave_up;       /* The matcher has met a limit, so matches are missing. It stays set. */
    struct lm_matcher *matcher;
} lm_search;

void lm_search_begin(lm_search *search, const lm_pattern *pattern, lm_span text);
/* This finds the next match. One may be empty, but not where the last one ended. */
bool lm_search_next(lm_search *search);
void lm_search_free(lm_search *search);

/* This appends `text`, with each match replaced by `content`. */
void lm_pattern_replace(lm_text *out, lm_search *search, const lm_pattern *pattern, lm_span text, lm_span content);

/* This is lm_pattern_replace for one ASCII character, and a `content` of at most four bytes. */
void lm_replace_byte(lm_text *out, uint8_t byte, lm_span text, lm_span content);
