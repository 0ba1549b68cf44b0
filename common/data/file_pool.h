/* A pool reads any number of files with a quarter of the descriptors that the process may have. The first files stay
 * open, and the rest reuse one descriptor. Under uniform or sequential access no other policy does better. */
#pragma once

#include "common/base/files.h"

typedef struct lm_pooled_file lm_pooled_file;

/* A zeroed pool is empty. */
typedef struct {
    lm_pooled_file *files;
    int64_t count, capacity;
    lm_input visitor;
    int64_t visitor_number;
} lm_file_pool;

/* Takes over an open file, with its lm_file_fingerprint, and returns its number: 0, 1, ... */
int64_t lm_file_pool_add(lm_file_pool *pool, lm_input *in, uint64_t fingerprint);

/* *in is valid until the next call. Refuses a file that has been replaced since it was added. */
LM_CHECKED lm_status lm_file_pool_get(lm_file_pool *pool, const lm_input **in, int64_t number, lm_error *err);

void lm_file_pool_close(lm_file_pool *pool);
