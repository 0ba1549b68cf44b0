/* lm_dropout as a kernel takes it. */
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/random.h"

struct dropout_mask {
    const int64_t *places; /* null at a rate of 0, whose threshold keeps everything */
    uint64_t key;
    uint32_t threshold;
    float gain;

    dropout_mask() = default;
    explicit dropout_mask(const lm_dropout &d)
        : places(d.rate > 0 ? vector_of<int64_t>(d.token_index) : nullptr), key(d.key),
          threshold(lm_dropout_threshold(d.rate)), gain(lm_dropout_gain(d.rate)) {}

    __device__ __forceinline__ uint64_t key_at(int64_t place) const {
        return lm_random_bits(key, (uint64_t)place);
    }

    __device__ __forceinline__ bool keeps(uint64_t row_key, uint32_t index) const {
        return lm_dropout_keeps(row_key, index, threshold);
    }

    __device__ __forceinline__ float factor(uint64_t row_key, uint32_t index) const {
        return keeps(row_key, index) ? gain : 0;
    }
};
