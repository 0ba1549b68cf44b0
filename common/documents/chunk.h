/* A chunk is a run of whole records from one input. It stands alone, so any thread can turn it into documents. */
#pragma once

#include "common/documents/findings.h"

/* An input that is not UTF-8 is refused once it has given this much text, which saves reading the rest. */
enum { LM_ENCODING_SAMPLE_BYTES = 64 << 20 };

/* A frame tells where a record lies. Lines and columns count from 1, and columns in bytes. A table's row has its
 * number for a line. */
typedef struct {
    int64_t start, bytes; /* A record over LM_MAX_RECORD_BYTES is not in the chunk. */
    int64_t line, column;
    bool is_null; /* The table has no value in this row. */
} lm_frame;

/* A chunk starts zeroed, and is used over and over. */
typedef struct {
    const char *name, *path, *compression; /* These describe the input, as source.h gives them. */
    lm_input_form form;
    bool takes_strings; /* The array began with a string. */
    lm_text bytes;
    lm_frame *frames;
    int64_t frame_count, frame_capacity;
    bool is_last;
    bool is_cut; /* The input cannot be read past these records, for the reason in `cut`. */
    lm_error cut;
} lm_chunk;

/* This passes each document to `use`, and adds to *found. `record` is scratch. Without skip_bad, a bad record or a cut
 * is refused with its location. */
LM_CHECKED lm_status lm_chunk_visit(lm_findings *found, const lm_chunk *chunk, lm_record *record,
                                    const lm_reading *reading, lm_document_use *use, void *context, lm_error *err);

/* This refuses an input whose text is not UTF-8. `found` holds all of it up to this chunk. The verdict falls where the
 * reading `ends`, or earlier in a long input. */
LM_CHECKED lm_status lm_chunk_check_encoding(const lm_chunk *chunk, const lm_findings *found, bool ends, lm_error *err);

/* After an input's last chunk, this refuses an input without documents, or logs what was skipped. */
LM_CHECKED lm_status lm_chunk_conclude(const lm_chunk *last, const lm_findings *found, bool may_be_empty,
                                       lm_error *err);

/* This returns "line", or "row" for a table. */
const char *lm_chunk_line_word(const lm_chunk *chunk);
/* This returns the remedy for text that is not UTF-8. */
lm_path lm_chunk_encoding_advice(const lm_chunk *chunk);

void lm_chunk_free(lm_chunk *chunk);
