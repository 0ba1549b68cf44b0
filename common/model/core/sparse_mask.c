#include "common/model/core/sparse_mask.h"

#include <assert.h>

#include "kernels/random.h"

void lm_sparse_mask_of_count(int32_t *indices, int64_t count, int64_t size, uint64_t key) {
    assert(count <= size && size <= INT32_MAX);
    for (int64_t i = 0, taken = 0; taken < count; i++)
        if (lm_uniform(key, i) * (double)(size - i) < (double)(count - taken)) indices[taken++] = (int32_t)i;
}

void lm_sparse_mask_of_density(int32_t *indices, int64_t capacity, int64_t size, double density, uint64_t key) {
    assert(size <= INT32_MAX);
    int64_t taken = 0;
    for (int64_t i = 0; i < size && taken < capacity; i++)
        if (lm_uniform(key, i) < density) indices[taken++] = (int32_t)i;
    while (taken < capacity)
        indices[taken++] = -1;
}
