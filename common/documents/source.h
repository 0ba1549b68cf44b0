/* A source presents a file or a pipe as a stream of bytes, decompressed if its content says that it is gzip or zstd. */
#pragma once

#include "common/base/buffers.h"

typedef struct lm_source lm_source;

/* "-" is standard input. `path` must outlive the source. The caller closes it in any case. */
LM_CHECKED lm_status lm_source_open(lm_source **source, const char *path, lm_error *err);
/* This accepts NULL. */
void lm_source_close(lm_source *source);

/* This returns the name that messages give the input. */
const char *lm_source_name(const char *path);

/* This returns "gzip" or "zstd", which is also the program that unpacks it; NULL for a raw file. */
const char *lm_source_compression(const lm_source *source);

/* A stream is cut where its compressed data stops early, or is followed by something else. What came before is sound.
 */
typedef enum { LM_SOURCE_GOES_ON, LM_SOURCE_ENDED, LM_SOURCE_CUT } lm_source_state;

/* This appends `bytes` bytes, or fewer if the stream does not go on. `err` describes a cut. Damaged data is refused. */
LM_CHECKED lm_status lm_source_read(lm_source_state *state, lm_source *source, lm_text *out, int64_t bytes,
                                    lm_error *err);

/* These return the count and the XXH3 of the bytes that were read from the file, which after the end or a cut are all
 * of them. */
int64_t lm_source_position(const lm_source *source);
uint64_t lm_source_checksum(const lm_source *source);

/* This refuses a compressed file if its first GiB of content is damaged or cut. */
LM_CHECKED lm_status lm_source_verify(const char *path, lm_error *err);
