/* llm.c's token .bin has 256 int32 of header (magic, version, count, zeros), then the tokens and nothing more.
 *   20240520, 1, count   uint16
 *   20240801, 7, count   uint32
 *   20240801, 0, 0       uint32, as many as the size gives */
#pragma once

#include "common/formats/block_checksums.h"
#include "common/formats/file_hash.h"
#include "common/formats/stored_tokens.h"

enum { LM_TOKEN_HEADER_BYTES = 1024 };

/* An index keeps the checksums of its tokens' blocks in this array, one .bin after another. */
#define LM_TOKEN_BLOCKS_ARRAY "token_blocks"

/* An index records this of a .bin. */
typedef struct {
    int64_t tokens;
    int token_bytes;                  /* 2 or 4 */
    uint64_t fingerprint;             /* This is lm_file_fingerprint's. */
    uint64_t checksum;                /* It covers all that follows the header. */
    int64_t block_checksums_position; /* It is 0 where there are none, as in version 1. */
} lm_token_file;

static inline int64_t lm_token_file_blocks(const lm_token_file *file) {
    return lm_block_count(file->tokens * file->token_bytes);
}

/* This tells whether the file starts with either magic. */
bool lm_has_token_header(const char *path);

/* This checks the header against the size, and fills in all but the checksum. The caller closes `in` in any case. */
LM_CHECKED lm_status lm_token_file_open(lm_input *in, lm_token_file *file, const char *path, lm_error *err);

/* This opens the file as lm_token_file_open does, and refuses a file other than the one that the index at `index_path`
 * lists. */
LM_CHECKED lm_status lm_token_file_open_listed(lm_input *in, const char *path, const lm_token_file *listed,
                                               const char *index_path, lm_error *err);

/* This reads the whole file, and compares its checksum. */
LM_CHECKED lm_status lm_token_file_verify(const lm_input *in, const lm_token_file *listed, lm_error *err);
/* This compares a checksum that the caller has taken on its own way through the file. */
LM_CHECKED lm_status lm_token_file_compare(const lm_token_file *listed, uint64_t checksum, const char *path,
                                           lm_error *err);

/* This proves, in the sense of lm_proof, that `path` is the listed file, even if it is damaged or cut short. */
LM_CHECKED lm_status lm_token_file_prove_listed(const char *path, const lm_token_file *listed, const char *index_path,
                                                lm_error *err);

/* Ids come as stored: one of 2^31 or more is negative. `index` is read only if the file has block checksums there. */
LM_CHECKED lm_status lm_token_file_read(int32_t *ids, const lm_input *in, const lm_token_file *file,
                                        const lm_input *index, int64_t first, int64_t count, lm_error *err);

/* This .bin is being written, under its temporary name. A zeroed output is closed. */
typedef struct {
    lm_output output;
    lm_token_file file;  /* It is complete after lm_token_output_finish. */
    int64_t max_counted; /* A header can count this many tokens. Past it the file takes the third form. */
    XXH3_state_t *checksum;
    lm_block_writer *blocks;
    void *buffer;
    int64_t buffered; /* The buffer has this many tokens. */
} lm_token_output;

/* The checksums of the blocks are added to `blocks`. */
LM_CHECKED lm_status lm_token_output_open(lm_token_output *out, const char *path, int token_bytes,
                                          lm_block_writer *blocks, lm_error *err);
/* A uint16 file that outgrows its header is rewritten as uint32, the only width that needs no count.
 * Its block writer then starts again, so that must serve no other file. */
LM_CHECKED lm_status lm_token_output_add(lm_token_output *out, const int32_t *ids, int64_t count, lm_error *err);
/* This adds tokens that have the file's width. The caller keeps a uint16 file within what its header can count. */
LM_CHECKED lm_status lm_token_output_add_stored(lm_token_output *out, const void *tokens, int64_t count, lm_error *err);
/* This syncs the file, and gives up the descriptor and the buffer. */
LM_CHECKED lm_status lm_token_output_finish(lm_token_output *out, lm_error *err);
/* This removes the temporary file. */
void lm_token_output_close(lm_token_output *out);
