/* This module reads and writes JSON files with jansson, which refuses nesting deeper than 2,048 levels. */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

#include "common/base/error.h"

enum { LM_SMALL_JSON_BYTES = 16 << 20 }; /* Configs and settings may be this large. */

/* These two give an object or refuse. `flags` are jansson's decoding flags; `path` names the text in messages. */
LM_CHECKED lm_status lm_json_parse(json_t **object, const char *text, int64_t bytes, size_t flags, const char *path,
                                   lm_error *err);
LM_CHECKED lm_status lm_json_load(json_t **object, const char *path, size_t flags, lm_error *err);

/* This returns text whose numbers read back exactly, in 15 digits where that is enough. The caller frees it. */
char *lm_json_text(const json_t *value, size_t flags);
LM_CHECKED lm_status lm_json_save(const char *path, const json_t *value, lm_error *err);

/* This makes a string from a path or an argument, which need not be UTF-8: other bytes become '?'. */
json_t *lm_json_string(const char *text);

/* This writes a hash as 16 hexadecimal digits, since JSON readers round large integers. */
json_t *lm_json_hash(uint64_t hash);

/* This reads a whole number, which may be written as 512 or as 512.0. */
bool lm_json_whole_number(const json_t *value, int64_t *out);

static inline bool lm_json_is_on(const json_t *object, const char *key) {
    return json_is_true(json_object_get(object, key));
}

/* This compares as json_equal does, but 0.0 equals 0, as which an editor may have saved it. */
bool lm_json_same_value(const json_t *a, const json_t *b);
