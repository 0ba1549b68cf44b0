/* These helpers make typed views of tensors, dispatch on the compute type, and launch kernels. */
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "kernels/cuda/internal.h"
#include "kernels/cuda/intrinsics.cuh"

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;

template <class T> constexpr lm_dtype dtype_of = LM_U8;
template <> inline constexpr lm_dtype dtype_of<float> = LM_F32;
template <> inline constexpr lm_dtype dtype_of<__nv_bfloat16> = LM_BF16;
template <> inline constexpr lm_dtype dtype_of<__half> = LM_F16;
template <> inline constexpr lm_dtype dtype_of<double> = LM_F64;
template <> inline constexpr lm_dtype dtype_of<int32_t> = LM_I32;
template <> inline constexpr lm_dtype dtype_of<int64_t> = LM_I64;

/* A kernel takes a tensor in this form, in which m[row] points to a row. */
template <class T> struct matrix {
    T *data;
    int64_t stride;

    __device__ __forceinline__ T *operator[](int64_t row) const {
        return data + row * stride;
    }
};

template <class T> static matrix<T> matrix_of(lm_tensor tensor) {
    assert(!tensor.data || tensor.dtype == dtype_of<T>);
    return {static_cast<T *>(tensor.data), tensor.stride};
}

template <class T> static T *vector_of(lm_tensor tensor) {
    assert(tensor.rows == 1);
    return matrix_of<T>(tensor).data;
}

/* This calls body(T()) with the compute type that `dtype` names. */
template <class Body> static void with_compute_type(lm_dtype dtype, Body body) {
    if (dtype == LM_BF16)
        body(__nv_bfloat16());
    else if (dtype == LM_F16)
        body(__half());
    else
        body(float());
}

struct launch_shape {
    dim3 grid, block;
    int shared_bytes = 0; /* dynamic */
};

/* This converts a count of blocks to gridDim.x. A count past the limit fails at the launch instead of wrapping
 * round. */
static inline unsigned grid_size(int64_t blocks) {
    return (unsigned)lm_min(blocks, (int64_t)INT32_MAX + 1);
}

template <class... Parameters, class... Arguments>
static void launch(lm_device *device, const char *name, void (*kernel)(Parameters...), launch_shape shape,
                   Arguments... arguments) {
    constexpr int SHARED_BYTES_UNASKED = 48 << 10;
    if (device->failure || shape.grid.x == 0) return;
    if (shape.shared_bytes > SHARED_BYTES_UNASKED &&
        !lm_cuda_check(device,
                       cudaFuncSetAttribute(reinterpret_cast<const void *>(kernel),
                                            cudaFuncAttributeMaxDynamicSharedMemorySize, shape.shared_bytes),
                       name))
        return;
    start_kernel(kernel, shape.grid, shape.block, shape.shared_bytes, lm_cuda_of(device)->stream, arguments...);
    lm_cuda_check(device, cudaGetLastError(), name);
}
