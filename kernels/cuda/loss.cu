/* Cross-entropy and its gradient, in place, one block a row. The first pass keeps a running maximum and sum. The second
 * goes backwards, so that it starts with what the cache saw last. */
#include <float.h>

#include "kernels/cuda/packs.cuh"

constexpr int MOST_THREADS = 512;
template <class T> constexpr int IN_FLIGHT = 64 / sizeof(pack<T>); /* loads that a thread starts before it uses one */

/* The sum of exp(logit - highest). */
struct softmax_sum {
    float highest, sum;
};

template <class T> static __device__ __forceinline__ void add_pack(softmax_sum &s, const pack<T> &logits) {
    float highest = s.highest, sum = 0;
#pragma unroll
    for (int k = 0; k < PACK; k++)
        highest = fmaxf(highest, logits[k]);
#pragma unroll
    for (int k = 0; k < PACK; k++)
        sum += exp_for<T>(logits[k] - highest);
    s = {highest, s.sum * exp_for<T>(s.highest - highest) + sum};
}

template <class T> static __device__ __forceinline__ softmax_sum over_warp(softmax_sum s) {
    float highest = warp_max(s.highest);
    return {highest, warp_sum(s.sum * exp_for<T>(s.highest - highest))};
}

template <class T> static __device__ __forceinline__ softmax_sum over_block(softmax_sum s) {
    __shared__ softmax_sum warps[MOST_THREADS / WARP];
    unsigned lane = threadIdx.x % WARP;
    s = over_warp<T>(s);
    if (lane == 0) warps[threadIdx.x / WARP] = s;
    __syncthreads();
    return over_warp<T>(lane < blockDim.x / WARP ? warps[lane] : softmax_sum{-FLT_MAX, 0});
}

/* Packs `step` apart, from `col`. What lies past the classes becomes -infinity, and so weighs nothing. */
template <class T>
static __device__ __forceinline__ void load_group(pack<T> (&group)[IN_FLIGHT<T>], const T *row, int col, int step,
                                                  int classes) {
#pragma unroll
    for (int i = 0; i < IN_FLIGHT<T>; i++)
        group[i] = load(row + (col + i * step), classes - (col + i * step), -INFINITY);
}

template <class T>
static __global__ void __launch_bounds__(MOST_THREADS, 2)
    cross_entropy_kernel(float *losses, matrix<T> logits, const int32_t *targets, int classes, int cols,
                         float gradient_scale) {
    T *row = logits[blockIdx.x];
    int target = targets[blockIdx.x], step = (int)blockDim.x * PACK, col = (int)threadIdx.x * PACK;
    bool counts = target != LM_NO_TARGET;
    float at_target = counts ? (float)row[target] : 0;
    softmax_sum s = {-FLT_MAX, 0};
    pack<T> group[IN_FLIGHT<T>];
    for (; col < cols; col += IN_FLIGHT<T> * step) {
        load_group(group, row, col, step, classes);
#pragma unroll
        for (int i = 0; i < IN_FLIGHT<T>; i++)
            add_pack(s, group[i]);
    }
    s = over_block<T>(s);
    if (threadIdx.x == 0) losses[blockIdx.x] = counts ? logf(s.sum) + (s.highest - at_target) : 0;
    if (gradient_scale == 0) return;

    float factor = counts ? gradient_scale / s.sum : 0;
    while ((col -= IN_FLIGHT<T> * step) >= 0) {
        load_group(group, row, col, step, classes);
#pragma unroll
        for (int i = 0, at = col; i < IN_FLIGHT<T>; i++, at += step) {
#pragma unroll
            for (int k = 0; k < PACK; k++)
                group[i].set(k, exp_for<T>(group[i][k] - s.highest) * factor);
            store(row + at, group[i], cols - at);
        }
    }
    /* By the thread that has just written it. */
    if (counts && target / PACK % blockDim.x == threadIdx.x)
        row[target] = (T)(gradient_scale * (exp_for<T>(at_target - s.highest) / s.sum - 1));
}

static void cross_entropy(lm_device *device, lm_tensor losses, lm_tensor logits, lm_tensor targets, int64_t classes,
                          float gradient_scale) {
    assert(logits.cols <= INT32_MAX / 2);
    unsigned threads = (unsigned)lm_min(MOST_THREADS, lm_ceil_div(logits.cols, (int64_t)PACK * WARP) * WARP);
    with_compute_type(logits.dtype, [&](auto zero) {
        using T = decltype(zero);
        launch(device, "cross_entropy", cross_entropy_kernel<T>, {grid_size(logits.rows), threads},
               vector_of<float>(losses), matrix_of<T>(logits), vector_of<int32_t>(targets), (int)classes,
               (int)logits.cols, gradient_scale);
    });
}

void lm_cuda_install_loss(lm_device *device) {
    device->cross_entropy = cross_entropy;
}
