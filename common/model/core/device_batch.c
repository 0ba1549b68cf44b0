#include "common/model/core/device_batch.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"

/* A token takes a word each for its id, its target and its position, one in cu_seqlens, and two for its index. */
void lm_device_batch_plan(lm_device_batch *copy, lm_plan *plan, int64_t capacity, bool has_dropout) {
    *copy = (lm_device_batch){.capacity = capacity, .has_dropout = has_dropout};
    lm_plan_add(plan, &copy->memory, LM_MEMORY_ACTIVATIONS, LM_I32, 1, (has_dropout ? 6 : 4) * capacity + 1);
}

void lm_device_batch_prepare(lm_device_batch *copy) {
    copy->host = lm_alloc(copy->memory.cols, sizeof *copy->host);
}

void lm_device_batch_free(lm_device_batch *copy) {
    free(copy->host);
    *copy = (lm_device_batch){0};
}

int64_t lm_padded_rows(const lm_device *device, int64_t rows) {
    int64_t multiple = lm_max(1, device->row_multiple);
    while (multiple > 1 && 16 * multiple > rows)
        multiple /= 2;
    return lm_ceil_div(rows, multiple) * multiple;
}

/* This puts `count` values, and their first ones again as padding, after the *words that are in use. */
static lm_tensor append_list(const lm_device_batch *copy, int64_t *words, const void *values, lm_dtype dtype,
                             int64_t count) {
    size_t size = (size_t)lm_dtype_bytes(dtype);
    char *first = (char *)(copy->host + *words);
    memcpy(first, values, (size_t)count * size);
    memcpy(first + (size_t)count * size, values, (size_t)(copy->count - count) * size);
    lm_tensor list = {lm_element(copy->memory, 0, *words), dtype, 1, copy->count, copy->count};
    *words += copy->count * (int64_t)(size / sizeof *copy->host);
    return list;
}

static lm_tensor append_targets(const lm_device_batch *copy, int64_t *words, const lm_batch *batch) {
    int32_t *targets = copy->host + *words;
    lm_tensor list = append_list(copy, words, batch->targets, LM_I32, batch->count);
    for (int64_t i = batch->count; i < copy->count; i++)
        targets[i] = LM_NO_TARGET;
    return list;
}

static lm_tensor append_cu_seqlens(const lm_device_batch *copy, int64_t *words, const lm_batch *batch) {
    int64_t first = *words;
    for (int64_t i = 0; i < batch->sequences; i++)
        copy->host[(*words)++] = batch->cu_seqlens[i];
    for (int64_t i = 0; batch->count + batch->cu_seqlens[i] < copy->count; i++)
        copy->host[(*words)++] = (int32_t)(batch->count + batch->cu_seqlens[i]);
    copy->host[(*words)++] = (int32_t)copy->count;
    return lm_cols(copy->memory, first, *words - first);
}

void lm_device_batch_upload(lm_device_batch *copy, lm_device *device, const lm_batch *batch, bool trains) {
    assert(batch->count <= copy->capacity);
    *copy = (lm_device_batch){
        .capacity = copy->capacity, .has_dropout = copy->has_dropout, .memory = copy->memory, .host = copy->host};
    if (batch->count == 0) return;
    copy->count = trains ? lm_min(lm_padded_rows(device, batch->count), copy->capacity) : batch->count;
    for (int64_t i = 0; i < batch->sequences; i++)
        copy->max_seqlen = lm_max(copy->max_seqlen, batch->cu_seqlens[i + 1] - batch->cu_seqlens[i]);

    int64_t words = 0; /* The 64-bit indices come first, for their alignment. */
    if (trains && copy->has_dropout)
        copy->token_index = append_list(copy, &words, batch->token_index, LM_I64, batch->count);
    copy->tokens = append_list(copy, &words, batch->tokens, LM_I32, batch->count);
    copy->positions = append_list(copy, &words, batch->positions, LM_I32, batch->count);
    copy->targets = append_targets(copy, &words, batch);
    copy->cu_seqlens = append_cu_seqlens(copy, &words, batch);
    device->upload(device, lm_cols(copy->memory, 0, words), copy->host);
}
