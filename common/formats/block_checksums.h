/* An index has a checksum for every 4 KiB of tokens and of offsets, so a reader verifies just what it reads. A block is
 * as large as a page, which the kernel reads whole anyway, and so shuffled sequences cost the disk little more. A
 * checksum is the low 32 bits of the block's XXH3. */
#pragma once

#include "common/base/output.h"
#include "common/formats/hdf5_file.h"

enum { LM_BLOCK_BYTES = 4096, LM_BLOCK_CHECKSUM_BYTES = 4 };

/* The last block may be short. */
static inline int64_t lm_block_count(int64_t bytes) {
    return (bytes + LM_BLOCK_BYTES - 1) / LM_BLOCK_BYTES;
}

/* This range of a file is divided into blocks from its start. */
typedef struct {
    const lm_input *file;
    int64_t position, bytes;
    const lm_input *index;
    int64_t checksums_position; /* It is 0 if the index has none. The range is then read unchecked. */
} lm_block_range;

/* This reads `bytes` bytes from `offset` in the range, and refuses them if a block that they touch is damaged. */
LM_CHECKED lm_status lm_block_range_read(void *out, const lm_block_range *range, int64_t offset, int64_t bytes,
                                         lm_error *err);

/* This finds the array `name` of `blocks` checksums. *position is 0 in an index of version 1, and for no blocks. */
LM_CHECKED lm_status lm_block_checksums_locate(int64_t *position, lm_h5 *index, const char *name, int64_t blocks,
                                               lm_error *err);

/* A block writer collects checksums until the index is written. Beyond a few of them they wait in a scratch file, so
 * memory does not grow with the data. A zeroed writer is closed. */
typedef struct {
    char *spool_path;
    lm_output spool;
    uint32_t *pending;
    int64_t pending_count;
} lm_block_writer;

void lm_block_writer_open(lm_block_writer *writer, const char *index_path);
/* Each call starts a block, so only the last call for a range may end inside one. */
LM_CHECKED lm_status lm_block_writer_add(lm_block_writer *writer, const void *data, int64_t bytes, lm_error *err);
/* This forgets all that was added. */
void lm_block_writer_clear(lm_block_writer *writer);
/* This moves the checksums into the array `name`, which is left out if there are none. */
LM_CHECKED lm_status lm_block_writer_put(lm_block_writer *writer, lm_h5 *index, const char *name, lm_error *err);
void lm_block_writer_close(lm_block_writer *writer);
