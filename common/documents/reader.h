/* A reader gives one input as a series of chunks. Where they end depends on the content alone. */
#pragma once

#include "common/documents/framer.h"
#include "common/documents/source.h"

/* A zeroed reader is closed. */
typedef struct {
    const char *name, *path;
    const lm_reading *reading;
    lm_source *source;
    lm_source_state state;
    lm_error cut; /* It is set if the state is LM_SOURCE_CUT. */
    lm_framer framer;
    lm_text carry;     /* These bytes were read, and are not yet in a chunk. */
    bool after_return; /* The last byte of plain text was a CR. */
} lm_reader;

/* This refuses a file of a kind that cannot be read. `path` and `reading` must outlive the reader and its chunks. The
 * caller closes the reader in any case. */
LM_CHECKED lm_status lm_reader_open(lm_reader *reader, const char *path, const lm_reading *reading, lm_error *err);
/* The caller repeats this until chunk->is_last. After a refusal the file is damaged, and earlier chunks may be too. */
LM_CHECKED lm_status lm_reader_next(lm_chunk *chunk, lm_reader *reader, lm_error *err);
void lm_reader_close(lm_reader *reader);
