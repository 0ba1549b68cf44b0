/* One record becomes one document. All of a JSON record is checked, one member is decoded, and no tree is built. */
#pragma once

#include "common/base/buffers.h"

enum { LM_MAX_RECORD_BYTES = 64 << 20, LM_MAX_RECORD_DEPTH = 1024 };

/* Start from zero with the first group set, and free() text.data. */
typedef struct {
    const char *field; /* the top-level member that holds the text; of several, the last counts */
    bool strict;       /* broken Unicode in the text is refused */
    bool in_array;     /* an element of an array, which may span lines */
    bool takes_string; /* a bare string is a document too */

    bool blank;                  /* there was no record */
    lm_text text;                /* valid UTF-8 */
    int64_t replaced;            /* broken UTF-8 sequences and lone surrogates in the text, now U+FFFD */
    int64_t foreign;             /* those of them that suggest another encoding, as encoding.h defines it */
    const uint8_t *first_repair; /* in the record's bytes, if something was replaced */
    int64_t fault;               /* after a refusal, the offset at fault; the message names no place */
} lm_record;

LM_CHECKED lm_status lm_record_scan(lm_record *record, lm_span json, lm_error *err);

/* The text is `bytes`, repaired. */
LM_CHECKED lm_status lm_decode_plain_text(lm_record *record, lm_span bytes, lm_error *err);
