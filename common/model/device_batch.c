#include "common/model/device_batch.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"

/* A position takes a word for each of its token, target and position, may start a sequence, and has two for a place. */
void lm_device_batch_plan(lm_device_batch *copy, lm_plan *plan, int64_t capacity, bool drops) {
    *copy = (lm_device_batch){.capacity = capacity, .drops = drops};
    lm_plan_add(plan, &copy->room, LM_MEMORY_ACTIVATIONS, LM_I32, 1, (drops ? 6 : 4) * capacity + 1);
}

void lm_device_batch_prepare(lm_device_batch *copy) {
    copy->host = lm_alloc(copy->room.cols, sizeof *copy->host);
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

/* Puts `count` values, and their first ones again as padding, after the *words that are in use. */
static lm_tensor append_list(const lm_device_batch *copy, int64_t *words, const void *values, lm_dtype dtype,
                             int64_t count) {
    size_t size = (size_t)lm_dtype_bytes(dtype);
    char *first = (char *)(copy->host + *words);
    memcpy(first, values, (size_t)count * size);
    memcpy(first + (size_t)count * size, values, (size_t)(copy->count - count) * size);
    lm_tensor list = {lm_element(copy->room, 0, *words), dtype, 1, copy->count, copy->count};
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

static lm_tensor append_starts(const lm_device_batch *copy, int64_t *words, const lm_batch *batch) {
    int64_t first = *words;
    for (int64_t i = 0; i < batch->sequences; i++)
        copy->host[(*words)++] = batch->cu_seqlens[i];
    for (int64_t i = 0; batch->count + batch->cu_seqlens[i] < copy->count; i++)
        copy->host[(*words)++] = (int32_t)(batch->count + batch->cu_seqlens[i]);
    copy->host[(*words)++] = (int32_t)copy->count;
    return lm_cols(copy->room, first, *words - first);
}

void lm_device_batch_take(lm_device_batch *copy, lm_device *device, const lm_batch *batch, bool trains) {
    assert(batch->count <= copy->capacity);
    *copy = (lm_device_batch){.capacity = copy->capacity, .drops = copy->drops, .room = copy->room, .host = copy->host};
    if (batch->count == 0) return;
    copy->count = trains ? lm_min(lm_padded_rows(device, batch->count), copy->capacity) : batch->count;
    for (int64_t i = 0; i < batch->sequences; i++)
        copy->max_seqlen = lm_max(copy->max_seqlen, batch->cu_seqlens[i + 1] - batch->cu_seqlens[i]);

    int64_t words = 0; /* the places come first, for their alignment */
    if (trains && copy->drops) copy->token_index = append_list(copy, &words, batch->token_index, LM_I64, batch->count);
    copy->tokens = append_list(copy, &words, batch->tokens, LM_I32, batch->count);
    copy->positions = append_list(copy, &words, batch->positions, LM_I32, batch->count);
    copy->targets = append_targets(copy, &words, batch);
    copy->cu_seqlens = append_starts(copy, &words, batch);
    device->upload(device, lm_cols(copy->room, 0, words), copy->host);
}
