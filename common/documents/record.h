/* One record becomes one document. All of a JSON record is checked, one member is decoded, and no tree is built. */
#pragma once

#include "common/base/buffers.h"

enum { LM_MAX_RECORD_BYTES = 64 << 20, LM_MAX_RECORD_DEPTH = 1024 };

/* A record starts zeroed but for the first group of members, and the owner frees text.data. */
typedef struct {
    const char *field; /* This top-level member holds the text. Of several, the last counts. */
    bool strict;       /* Broken Unicode in the text is refused. */
    bool in_array;     /* The record is an element of an array, and may span lines. */
    bool takes_string; /* A bare string is a document too. */

    bool blank;                  /* There was no record. */
    lm_text text;                /* It is valid UTF-8. */
    int64_t replaced;            /* This many broken UTF-8 sequences and lone surrogates are now U+FFFD. */
    int64_t foreign;             /* This many of the repairs suggest another encoding, as encoding.h defines it. */
    const uint8_t *first_repair; /* It points into the record's bytes, if something was replaced. */
    int64_t fault;               /* After a refusal this is the offset at fault, which the message does not name. */
} lm_record;

LM_CHECKED lm_status lm_record_scan(lm_record *record, lm_span json, lm_error *err);

/* The text is `bytes`, repaired. */
LM_CHECKED lm_status lm_decode_plain_text(lm_record *record, lm_span bytes, lm_error *err);
