/* An inflater decompresses one gzip member at a time, with ISA-L where the build found it, else with zlib. */
#pragma once

#include "common/base/buffers.h"

typedef struct lm_inflater lm_inflater;

typedef enum {
    LM_INFLATE_MORE,
    LM_INFLATE_MEMBER_ENDED,
    LM_INFLATE_BAD_CHECKSUM,
    LM_INFLATE_BAD_DATA
} lm_inflate_result;

/* This returns NULL if the library cannot start. */
lm_inflater *lm_inflater_new(void);
void lm_inflater_free(lm_inflater *inflater);

/* This must be called before each member. */
void lm_inflater_restart(lm_inflater *inflater);

/* This consumes from the front of *in, and appends at most `max_bytes` bytes. Both sizes are below 2 GiB. */
lm_inflate_result lm_inflate(lm_inflater *inflater, lm_text *out, int64_t max_bytes, lm_span *in);
