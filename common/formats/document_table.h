/* A document table divides a run of tokens into documents. The token index and the dataset index each have one. Its
 * arrays hold documents + 1 running totals. They can take gigabytes, so neither reader nor writer keeps them in
 * memory. */
#pragma once

#include "common/formats/block_checksums.h"

typedef enum { LM_TOKEN_OFFSETS, LM_TEXT_OFFSETS, LM_OFFSET_KINDS } lm_offset_kind;

typedef struct {
    int64_t tokens;
    int64_t documents; /* It is 0 where the tokens are not divided. */
    int64_t text_bytes;
    int64_t highest_id;          /* It is -1 if there is no document. */
    int64_t highest_id_document; /* This is the first document with the highest id. */
    struct {
        int64_t position; /* The array starts at this byte of the file. */
        uint64_t checksum;
        int64_t block_checksums_position; /* It is 0 where there are none, as in version 1. */
    } offsets[LM_OFFSET_KINDS];
} lm_document_table;

LM_CHECKED lm_status lm_document_table_get(lm_document_table *table, lm_h5 *index, lm_error *err);

/* This reads entries [first, first + count) of an array from the index without HDF5, and checks them for damage, order
 * and range. */
LM_CHECKED lm_status lm_document_table_read(int64_t *offsets, const lm_document_table *table, const lm_input *index,
                                            lm_offset_kind kind, int64_t first, int64_t count, lm_error *err);

/* This reads both arrays, and compares their checksums. */
LM_CHECKED lm_status lm_document_table_verify(const lm_document_table *table, const lm_input *index, lm_error *err);

/* An HDF5 array needs its length first, so a writer's entries wait in a scratch file. A zeroed writer is closed. */
typedef struct {
    lm_document_table table;
    lm_output spool;
    lm_block_writer blocks;
    int64_t (*pending)[LM_OFFSET_KINDS];
    int64_t pending_count;
} lm_document_writer;

LM_CHECKED lm_status lm_document_writer_open(lm_document_writer *writer, const char *index_path, lm_error *err);
/* A document has `count` tokens, at least one, and `highest` is the highest id among them. */
LM_CHECKED lm_status lm_document_writer_add(lm_document_writer *writer, int64_t count, int64_t highest,
                                            int64_t text_bytes, lm_error *err);
/* This puts the table into the index. No other function of the writer calls HDF5. */
LM_CHECKED lm_status lm_document_writer_put(lm_document_writer *writer, lm_h5 *index, lm_error *err);
void lm_document_writer_close(lm_document_writer *writer);
