/* A pack is a run of neighbouring elements that a thread moves in vectorized 16-byte accesses. This file also has the
 * warp reductions. */
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/random.h"

constexpr int PACK = 8; /* This makes 16 bytes in a 16-bit type. */

template <class T, int N = PACK> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) pack {
    T values[N];

    __device__ __forceinline__ float operator[](int i) const {
        return (float)values[i];
    }

    __device__ __forceinline__ void set(int i, float value) {
        values[i] = (T)value;
    }
};

template <class T, int N> static __device__ __forceinline__ pack<T, N> converted(const pack<float, N> &from) {
    pack<T, N> result;
#pragma unroll
    for (int k = 0; k < N; k++)
        result.set(k, from[k]);
    return result;
}

/* This returns the bits of bf16 values. `index` is the first value's r * cols + c, as in lm_rounding. */
template <int N>
static __device__ __forceinline__ pack<uint16_t, N> stochastic_round(const pack<float, N> &from,
                                                                     const lm_rounding &rounding, int64_t index) {
    pack<uint16_t, N> result;
#pragma unroll
    for (int k = 0; k < N; k++) {
        int64_t draw = rounding.first_draw + index + k;
        result.values[k] = (uint16_t)lm_stochastic_round(__float_as_uint(from[k]), lm_rounding_key(rounding.key, draw),
                                                         (uint32_t)draw);
    }
    return result;
}

/* A pack is moved as these built-in vector types, since a copy of the struct itself would go element by element. */
template <int BYTES> struct access_of;
template <> struct access_of<1> { using type = uint8_t; };
template <> struct access_of<2> { using type = uint16_t; };
template <> struct access_of<4> { using type = uint32_t; };
template <> struct access_of<8> { using type = uint2; };
template <> struct access_of<16> { using type = uint4; };

template <class T, int N> static __device__ __forceinline__ bool is_whole(const T *at, int64_t left) {
    return left >= N && reinterpret_cast<uintptr_t>(at) % alignof(pack<T, N>) == 0;
}

/* `left` counts the elements from `at` to the end of its row. Those past the end read as `absent`, and are not written.
 */
template <int N = PACK, class T>
static __device__ __forceinline__ pack<T, N> load(const T *at, int64_t left, float absent = 0) {
    using access = typename access_of<alignof(pack<T, N>)>::type;
    pack<T, N> result;
    if (is_whole<T, N>(at, left)) {
#pragma unroll
        for (int i = 0; i < (int)(sizeof result / sizeof(access)); i++) {
            access bits = reinterpret_cast<const access *>(at)[i];
            memcpy(reinterpret_cast<char *>(&result) + i * sizeof bits, &bits, sizeof bits);
        }
    } else {
#pragma unroll
        for (int i = 0; i < N; i++)
            result.values[i] = i < left ? at[i] : (T)absent;
    }
    return result;
}

/* This loads a pack of fp32 or bf16 values, from `offset` elements after `data`. */
template <int N>
static __device__ __forceinline__ pack<float, N> load_widened(const void *data, bool is_bf16, int64_t offset,
                                                              int64_t left) {
    if (!is_bf16) return load<N>(static_cast<const float *>(data) + offset, left);
    pack<__nv_bfloat16, N> narrow = load<N>(static_cast<const __nv_bfloat16 *>(data) + offset, left);
    pack<float, N> wide;
#pragma unroll
    for (int k = 0; k < N; k++)
        wide.set(k, narrow[k]);
    return wide;
}

template <class T, int N> static __device__ __forceinline__ void store(T *at, const pack<T, N> &from, int64_t left) {
    using access = typename access_of<alignof(pack<T, N>)>::type;
    if (is_whole<T, N>(at, left)) {
#pragma unroll
        for (int i = 0; i < (int)(sizeof from / sizeof(access)); i++) {
            access bits;
            memcpy(&bits, reinterpret_cast<const char *>(&from) + i * sizeof bits, sizeof bits);
            reinterpret_cast<access *>(at)[i] = bits;
        }
    } else {
#pragma unroll
        for (int i = 0; i < N; i++)
            if (i < left) at[i] = from.values[i];
    }
}

/* This calls body(T()) with the compute type that `dtype` names, inside a kernel. */
template <class Body> static __device__ __forceinline__ void with_type(lm_dtype dtype, Body body) {
    if (dtype == LM_F32)
        body(float());
    else if (dtype == LM_BF16)
        body(__nv_bfloat16());
    else
        body(__half());
}

/* A pack starts at (row, col), and its row has `left` elements from there on. */
struct pack_coords {
    int64_t row, col, left;
};

/* A pack_grid numbers the packs of a tensor, row by row. */
struct pack_grid {
    int64_t rows, cols, in_row;
    uint64_t reciprocal; /* This is 2^64 / in_row, rounded down, since a GPU cannot divide integers quickly. */
    int width;

    pack_grid() = default;
    explicit pack_grid(lm_tensor t, int pack_width = PACK)
        : rows(t.rows), cols(t.cols), in_row(lm_ceil_div(t.cols, pack_width)),
          reciprocal(UINT64_MAX / lm_max(in_row, 1)), width(pack_width) {}

    __host__ __device__ int64_t count() const {
        return rows * in_row;
    }

    launch_shape one_a_thread(unsigned threads) const {
        return {grid_size(lm_ceil_div(count(), threads)), threads};
    }

    __device__ __forceinline__ pack_coords coords(int64_t index) const {
        int64_t row = (int64_t)__umul64hi(index, reciprocal), rest = index - row * in_row;
        if (rest >= in_row) row++, rest -= in_row;
        int64_t col = rest * width;
        return {row, col, cols - col};
    }
};

constexpr float LOG2_E = 1.4426950408889634f;

/* This returns exp(x), as exactly as a result of type T needs. */
template <class T> static __device__ __forceinline__ float exp_for(float x) {
    if constexpr (sizeof(T) == sizeof(float))
        return expf(x);
    else
        return fast_exp2(x * LOG2_E);
}

/* Every lane gets the same bits. */
template <class T> static __device__ __forceinline__ T warp_sum(T value) {
#pragma unroll
    for (int distance = WARP / 2; distance > 0; distance /= 2)
        value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

static __device__ __forceinline__ float warp_max(float value) {
#pragma unroll
    for (int distance = WARP / 2; distance > 0; distance /= 2)
        value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}
