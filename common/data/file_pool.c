#include "common/data/file_pool.h"

#include <stdlib.h>
#include <sys/resource.h>

#include "common/base/memory.h"
#include "common/formats/file_hash.h"

struct lm_pooled_file {
    char *path;
    uint64_t fingerprint;
    lm_input in; /* closed for those that use the pool's spare descriptor */
};

static bool may_stay_open(int64_t number) {
    struct rlimit limit;
    return getrlimit(RLIMIT_NOFILE, &limit) == 0 && (rlim_t)number < limit.rlim_cur / 4;
}

int64_t lm_file_pool_add(lm_file_pool *pool, lm_input *in, uint64_t fingerprint) {
    int64_t number = pool->count++;
    pool->files = lm_grow(pool->files, &pool->capacity, pool->count, sizeof *pool->files);
    pool->files[number] = (lm_pooled_file){lm_format("%s", in->path), fingerprint, *in};
    *in = (lm_input){0};
    if (!may_stay_open(number)) lm_input_close(&pool->files[number].in);
    return number;
}

static lm_status reopen(lm_input *in, const lm_pooled_file *file, lm_error *err) {
    uint64_t fingerprint;
    LM_TRY(lm_input_open(in, file->path, err));
    LM_TRY(lm_file_fingerprint(&fingerprint, in, err));
    if (fingerprint == file->fingerprint) return LM_OK;
    return lm_refuse(err, "%s: changed while in use; restore it, or start again on the new data", file->path);
}

lm_status lm_file_pool_get(lm_file_pool *pool, const lm_input **in, int64_t number, lm_error *err) {
    const lm_pooled_file *file = &pool->files[number];
    *in = file->in.path ? &file->in : &pool->visitor;
    if (file->in.path || (pool->visitor.path && pool->visitor_number == number)) return LM_OK;
    lm_input_close(&pool->visitor);
    pool->visitor_number = number;
    lm_status status = reopen(&pool->visitor, file, err);
    if (status) lm_input_close(&pool->visitor);
    return status;
}

void lm_file_pool_close(lm_file_pool *pool) {
    for (int64_t i = 0; i < pool->count; i++) {
        lm_input_close(&pool->files[i].in);
        free(pool->files[i].path);
    }
    lm_input_close(&pool->visitor);
    free(pool->files);
    *pool = (lm_file_pool){0};
}
