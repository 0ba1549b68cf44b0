/* This kernel computes cross-entropy and its gradient in place, with a block for each row. The first pass is an online
 * softmax. The second goes backwards, so that it starts with what the cache saw last. */
#include <float.h>

#include "kernels/cuda/packs.cuh"

constexpr int MOST_THREADS = 512;
/* A thread starts this many loads before it uses one. */
template <class T> constexpr int IN_FLIGHT = 64 / sizeof(pack<T>);

/* `sum` is the sum of exp(logit - row_max) over the logits seen so far. */
struct online_softmax {
    float row_max, sum;
};

template <class T> static __device__ __forceinline__ void add_pack(online_softmax &s, const pack<T> &logits) {
    float row_max = s.row_max, sum = 0;
#pragma unroll
    for (int k = 0; k < PACK; k++)
        row_max = fmaxf(row_max, logits[k]);
#pragma unroll
    for (int k = 0; k < PACK; k++)
        sum += exp_for<T>(logits[k] - row_max);
    s = {row_max, s.sum * exp_for<T>(s.row_max - row_max) + sum};
}

template <class T> static __device__ __forceinline__ online_softmax over_warp(online_softmax s) {
    float row_max = warp_max(s.row_max);
    return {row_max, warp_sum(s.sum * exp_for<T>(s.row_max - row_max))};
}

template <class T> static __device__ __forceinline__ online_softmax over_block(online_softmax s) {
    __shared__ online_softmax warps[MOST_THREADS / WARP];
    unsigned lane = threadIdx.x % WARP;
    s = over_warp<T>(s);
    if (lane == 0) warps[threadIdx.x / WARP] = s;
    __syncthreads();
    return over_warp<T>(lane < blockDim.x / WARP ? warps[lane] : online_softmax{-FLT_MAX, 0});
}

/* This loads packs that are `step` apart, from `col` on. Columns past the classes become -infinity, and so have no
 * probability. */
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
                         float gradient_scale, float z_loss) {
    T *row = logits[blockIdx.x];
    int target = targets[blockIdx.x], step = (int)blockDim.x * PACK, col = (int)threadIdx.x * PACK;
    bool counts = target != LM_NO_TARGET;
    float at_target = counts ? (float)row[target] : 0;
    online_softmax s = {-FLT_MAX, 0};
    pack<T> group[IN_FLIGHT<T>];
    for (; col < cols; col += IN_FLIGHT<T> * step) {
        load_group(group, row, col, step, classes);
#pragma unroll
        for (int i = 0; i < IN_FLIGHT<T>; i++)
            add_pack(s, group[i]);
    }
    s = over_block<T>(s);
    if (threadIdx.x == 0) losses[blockIdx.x] = counts ? logf(s.sum) + (s.row_max - at_target) : 0;
    if (gradient_scale == 0) return;

    /* The gradient of z_loss * lse^2 is 2 z_loss lse times the softmax, so it only changes the softmax's weight. */
    float softmax_weight = 1 + 2 * z_loss * (logf(s.sum) + s.row_max);
    float factor = counts ? gradient_scale * softmax_weight / s.sum : 0;
    while ((col -= IN_FLIGHT<T> * step) >= 0) {
        load_group(group, row, col, step, classes);
#pragma unroll
        for (int i = 0, at = col; i < IN_FLIGHT<T>; i++, at += step) {
#pragma unroll
            for (int k = 0; k < PACK; k++)
                group[i].set(k, exp_for<T>(group[i][k] - s.row_max) * factor);
            store(row + at, group[i], cols - at);
        }
    }
    /* The thread that has just written the target's gradient also subtracts the one-hot term. */
    if (counts && target / PACK % blockDim.x == threadIdx.x)
        row[target] = (T)(gradient_scale * (softmax_weight * exp_for<T>(at_target - s.row_max) / s.sum - 1));
}

static void cross_entropy(lm_device *device, lm_tensor losses, lm_tensor logits, lm_tensor targets, int64_t classes,
                          float gradient_scale, float z_loss) {
    assert(logits.cols <= INT32_MAX / 2);
    unsigned threads = (unsigned)lm_min(MOST_THREADS, lm_ceil_div(logits.cols, (int64_t)PACK * WARP) * WARP);
    with_compute_type(logits.dtype, [&](auto zero) {
        using T = decltype(zero);
        launch(device, "cross_entropy", cross_entropy_kernel<T>, {grid_size(logits.rows), threads},
               vector_of<float>(losses), matrix_of<T>(logits), vector_of<int32_t>(targets), (int)classes,
               (int)logits.cols, gradient_scale, z_loss);
    });
}

void lm_cuda_install_cross_entropy(lm_device *device) {
    device->cross_entropy = cross_entropy;
}
