/* The parts of Oniguruma's syntax that stand for one character: literals, escapes and classes. */
#pragma once

#include "common/base/error.h"
#include "common/text/patterns/character_set.h"

enum { LM_MAX_PATTERN_DEPTH = 32 }; /* of groups, and of classes */

/* These move `rest`, the unread part of a pattern, past what they read. */
static inline void lm_skip(lm_span *rest, int64_t bytes) {
    *rest = lm_span_part(*rest, bytes, rest->bytes);
}

static inline bool lm_accept(lm_span *rest, const char *text) {
    bool found = lm_span_starts_with(*rest, lm_span_of(text));
    if (found) lm_skip(rest, (int64_t)strlen(text));
    return found;
}

/* `rest` is not empty, and `set` is. The message is the name of what cannot be read. */
LM_CHECKED lm_status lm_read_set(lm_character_set *set, lm_span *rest, bool ignores_case, lm_error *err);
