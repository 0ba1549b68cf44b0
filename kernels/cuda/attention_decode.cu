/* One query against cached keys, in fp32 arithmetic. A block has one slice of one head's output. Its warps take tiles
 * of 32 keys in turn, each with a running maximum and sum, and are added in order at the end. */
#include "kernels/cuda/attention.cuh"

constexpr int WARPS = 8, THREADS = WARPS * WARP;
constexpr int LANE_COLS = 4, SLICE = LANE_COLS * WARP;

struct warp_results {
    float peak[WARPS], total[WARPS], out[WARPS][SLICE];
};

template <class T> static __device__ __forceinline__ float dot(const T *query, const T *key, int size) {
    float sum = 0;
    for (int col = 0; col < size; col += PACK) {
        pack<T> q = load(query + col, size - col), k = load(key + col, size - col);
#pragma unroll
        for (int i = 0; i < PACK; i++)
            sum = fmaf(q[i], k[i], sum);
    }
    return sum;
}

/* The grid is too small to fill a card, so occupancy does not matter. Unless it is told that one block a multiprocessor
 * is enough, the ptxas of CUDA 12.0 and 12.2 spills in order to use fewer registers. */
template <class T>
static __global__ void __launch_bounds__(THREADS, 1)
    attention_decode_kernel(T *out, const T *queries, matrix<T> keys, matrix<T> values, int length, int group, int size,
                            float scale) {
    warp_results &shared = *static_cast<warp_results *>(dynamic_shared());
    int head = (int)blockIdx.x, slice = (int)blockIdx.y * SLICE, warp = (int)(threadIdx.x / WARP), lane = lane_index();
    int query_col = head * size, key_col = head / group * size;
    float peak = -INFINITY, share = 0, sums[LANE_COLS] = {};
    for (int first = warp * WARP; first < length; first += THREADS) {
        float score = -INFINITY;
        if (first + lane < length) score = scale * dot<T>(queries + query_col, keys[first + lane] + key_col, size);
        float new_peak = fmaxf(peak, warp_max(score)), fade = expf(peak - new_peak), weight = expf(score - new_peak);
        peak = new_peak;
        share = share * fade + weight;
#pragma unroll
        for (int c = 0; c < LANE_COLS; c++)
            sums[c] *= fade;
        for (int j = 0; j < WARP && first + j < length; j++) {
            float weight_of_j = __shfl_sync(ALL_LANES, weight, j);
#pragma unroll
            for (int c = 0; c < LANE_COLS; c++) {
                int col = slice + c * WARP + lane;
                if (col < size) sums[c] = fmaf(weight_of_j, (float)values[first + j][key_col + col], sums[c]);
            }
        }
    }
    share = warp_sum(share);
    if (lane == 0) shared.peak[warp] = peak, shared.total[warp] = share;
#pragma unroll
    for (int c = 0; c < LANE_COLS; c++)
        shared.out[warp][c * WARP + lane] = sums[c];
    __syncthreads();

    int col = (int)threadIdx.x;
    if (col >= SLICE || slice + col >= size) return;
    float total = 0, sum = 0;
    for (float other : shared.peak)
        peak = fmaxf(peak, other);
    for (int w = 0; w < WARPS; w++) {
        float fade = expf(shared.peak[w] - peak);
        total = fmaf(fade, shared.total[w], total);
        sum = fmaf(fade, shared.out[w][col], sum);
    }
    out[query_col + slice + col] = (T)(sum / total);
}

void lm_cuda_attention_decode(lm_device *device, lm_tensor out, lm_tensor queries, lm_tensor keys, lm_tensor values,
                              int64_t head_dim) {
    with_compute_type(out.dtype, [&](auto zero) {
        using T = decltype(zero);
        dim3 grid(grid_size(out.cols / head_dim), (unsigned)lm_ceil_div(head_dim, SLICE));
        launch(device, "attention_decode", attention_decode_kernel<T>, {grid, THREADS, sizeof(warp_results)},
               vector_of<T>(out), vector_of<T>(queries), matrix_of<T>(keys), matrix_of<T>(values), (int)keys.rows,
               (int)(out.cols / keys.cols), (int)head_dim, (float)(1 / sqrt((double)head_dim)));
    });
}
