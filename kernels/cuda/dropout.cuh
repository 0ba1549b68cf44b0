/* A kernel takes an lm_dropout in this form. */
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/random.h"

struct dropout_mask {
    const int64_t *token_index; /* This is null at a rate of 0, whose threshold keeps everything. */
    uint64_t key;
    uint32_t threshold;
    float keep_scale;

    dropout_mask() = default;
    explicit dropout_mask(const lm_dropout &d)
        : token_index(d.rate > 0 ? vector_of<int64_t>(d.token_index) : nullptr), key(d.key),
          threshold(lm_dropout_threshold(d.rate)), keep_scale(lm_dropout_scale(d.rate)) {}

    __device__ __forceinline__ uint64_t key_at(int64_t token) const {
        return lm_random_bits(key, (uint64_t)token);
    }

    __device__ __forceinline__ bool keeps(uint64_t row_key, uint32_t index) const {
        return lm_dropout_keeps(row_key, index, threshold);
    }

    __device__ __forceinline__ float factor(uint64_t row_key, uint32_t index) const {
        return keeps(row_key, index) ? keep_scale : 0;
    }
};
