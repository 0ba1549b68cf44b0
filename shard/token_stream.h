/* A stream reads all tokens of a listing from first to last, with one file open. Checksums are compared on the way. */
#pragma once

#include "shard/foreign.h"
#include "shard/meter.h"

/* A zeroed stream is closed. */
typedef struct {
    const lm_listing *listing;
    int token_bytes;
    lm_meter *meter;
    int64_t next_file, end_file;
    lm_foreign_reader *foreign; /* It reads the files in our place if they are foreign. */
    lm_input in;
    int64_t offset; /* This lies in the open file. */
    XXH3_state_t *checksum;
    char *stored, *converted;
    const char *tokens; /* These were read but not yet taken. */
    int64_t count;
} lm_token_stream;

/* Tokens come in the width `token_bytes`. One that does not fit it is refused. */
void lm_token_stream_open(lm_token_stream *stream, const lm_listing *listing, int token_bytes, lm_meter *meter);

/* This leaves out all files but this one, and drops whatever was under way. */
void lm_token_stream_choose_file(lm_token_stream *stream, int64_t file);

/* This takes from 1 to `most` tokens, valid until the next call. The caller knows that some are left. A damaged file is
 * refused before its last tokens are given, so nothing counts until then. */
LM_CHECKED lm_status lm_token_stream_take(lm_token_stream *stream, const void **tokens, int64_t *count, int64_t most,
                                          lm_error *err);

void lm_token_stream_close(lm_token_stream *stream);
