/* A reader gives one input as a series of chunks. Where they end depends on the content alone. */
#pragma once

#include "common/documents/framer.h"
#include "common/documents/source.h"
#include "common/formats/table.h"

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

    /* These serve LM_FORM_ROWS. A table that is a plain file has no source. */
    lm_table table;
    int64_t table_bytes, first_group;
    double groups_read;
    uint64_t row_checksum;
    int64_t carry_used;      /* An Arrow stream has taken this much of the carry. */
    lm_status source_status; /* If the source fails under an Arrow stream, `cut` says why. */
} lm_reader;

/* This refuses a file of a kind that cannot be read. `path` and `reading` must outlive the reader and its chunks. The
 * caller closes the reader in any case, and does not move it. */
LM_CHECKED lm_status lm_reader_open(lm_reader *reader, const char *path, const lm_reading *reading, lm_error *err);
/* The caller repeats this until chunk->is_last. After a refusal the file is damaged, and earlier chunks may be too. */
LM_CHECKED lm_status lm_reader_next(lm_chunk *chunk, lm_reader *reader, lm_error *err);
/* Before the first chunk, this limits a table to the row groups from `first` up to, and without, `end`. */
void lm_reader_select(lm_reader *reader, int64_t first, int64_t end);

/* This returns how many bytes of the stored file are done. In a table it is an estimate, until all is read. */
int64_t lm_reader_position(const lm_reader *reader);
/* This returns the XXH3 of those bytes. The other columns of a table that is a plain file are not read, so there it is
 * the sum of each string's XXH3, with the row's number as the seed. The sums of a file's parts add up to the whole's.
 */
uint64_t lm_reader_checksum(const lm_reader *reader);

void lm_reader_close(lm_reader *reader);
