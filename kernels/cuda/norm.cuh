/* RMSNorm and QK-norm share the shape of a block, the sum over a row, and the sum of a norm weight's gradient. */
#pragma once

#include "kernels/cuda/packs.cuh"

constexpr int MOST_THREADS = 1024, LEAST_THREADS = 256;
/* A block of weight_gradient_kernel reads 32-byte runs of many rows. */
constexpr int WEIGHT_COLUMNS = 8, WEIGHT_LANES = 64;

/* A thread takes one pack of each tile of a row. blockDim.x is a power of two up to a warp, or else whole warps, and a
 * row of several tiles has a block to itself. */
static dim3 norm_block(int64_t packs) {
    int64_t tiles = lm_ceil_div(packs, MOST_THREADS), across = 1;
    while (across < lm_ceil_div(packs, tiles))
        across += lm_min(across, WARP);
    return {(unsigned)across, (unsigned)lm_max(1, LEAST_THREADS / across)};
}

/* The whole block calls this, and a row has whole warps. Successive calls alternate `buffer`, so that one barrier is
 * enough. */
static __device__ __forceinline__ float row_sum(float value, int buffer) {
    __shared__ float warps[2][MOST_THREADS / WARP];
    unsigned in_row = blockDim.x / WARP, lane = threadIdx.x % WARP;
    float *own = &warps[buffer][(size_t)threadIdx.y * in_row];
    value = warp_sum(value);
    if (lane == 0) own[threadIdx.x / WARP] = value;
    __syncthreads();
    return warp_sum(lane < in_row ? own[lane] : 0.0f);
}

/* d_weight[cols] is the sum of the rows of partials[rows, cols]. */
struct weight_gradient {
    float *d_weight;
    matrix<float> partials;
    int rows, cols;
};

static __global__ void __launch_bounds__(WEIGHT_COLUMNS *WEIGHT_LANES)
    weight_gradient_kernel(weight_gradient first, weight_gradient second, bool adds) {
    __shared__ float lanes[WEIGHT_LANES][WEIGHT_COLUMNS];
    const weight_gradient job = blockIdx.y == 0 ? first : second;
    int col = (int)(blockIdx.x * WEIGHT_COLUMNS + threadIdx.x);
    float sum = 0;
#pragma unroll 8
    for (int row = (int)threadIdx.y; row < (col < job.cols ? job.rows : 0); row += WEIGHT_LANES)
        sum += job.partials[row][col];
    lanes[threadIdx.y][threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.y != 0 || col >= job.cols) return;
    for (int lane = 1; lane < WEIGHT_LANES; lane++)
        sum += lanes[lane][threadIdx.x];
    job.d_weight[col] = adds ? job.d_weight[col] + sum : sum;
}

/* One launch sums the gradient of one weight, or of two. */
static void sum_weight_gradients(lm_device *device, const char *name, bool adds, weight_gradient first,
                                 weight_gradient second = {}) {
    dim3 grid(grid_size(lm_ceil_div(lm_max(first.cols, second.cols), WEIGHT_COLUMNS)), second.d_weight ? 2 : 1);
    launch(device, name, weight_gradient_kernel, {grid, dim3(WEIGHT_COLUMNS, WEIGHT_LANES)}, first, second, adds);
}
