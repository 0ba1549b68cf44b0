/* This kernel attends from one query to the KV cache, in fp32 arithmetic. A block has one slice of one head's output.
 * Its warps take tiles of 32 keys round-robin, each with its own online softmax, and are combined in order at the
 * end. */
#include "kernels/cuda/attention.cuh"

constexpr int WARPS = 8, THREADS = WARPS * WARP;
constexpr int LANE_COLS = 4, SLICE = LANE_COLS * WARP;

struct warp_results {
    float row_max[WARPS], total[WARPS], out[WARPS][SLICE];
};

template <class T> static __device__ __forceinline__ float dot(const T *query, const T *key, int head_dim) {
    float sum = 0;
    for (int col = 0; col < head_dim; col += PACK) {
        pack<T> q = load(query + col, head_dim - col), k = load(key + col, head_dim - col);
#pragma unroll
        for (int i = 0; i < PACK; i++)
            sum = fmaf(q[i], k[i], sum);
    }
    return sum;
}

/* The grid is too small to fill a GPU, so occupancy does not matter. Unless it is told that one block a multiprocessor
 * is enough, the ptxas of CUDA 12.0 and 12.2 spills in order to use fewer registers. */
template <class T>
static __global__ void __launch_bounds__(THREADS, 1)
    attention_decode_kernel(T *out, const T *queries, matrix<T> keys, matrix<T> values, int length, int group,
                            int head_dim, float scale) {
    warp_results &shared = *static_cast<warp_results *>(dynamic_shared());
    int head = (int)blockIdx.x, slice = (int)blockIdx.y * SLICE, warp = (int)(threadIdx.x / WARP), lane = lane_index();
    int query_col = head * head_dim, key_col = head / group * head_dim;
    float row_max = -INFINITY, row_sum = 0, sums[LANE_COLS] = {};
    for (int first = warp * WARP; first < length; first += THREADS) {
        float score = -INFINITY;
        if (first + lane < length) score = scale * dot<T>(queries + query_col, keys[first + lane] + key_col, head_dim);
        float new_max = fmaxf(row_max, warp_max(score)), rescale = expf(row_max - new_max),
              prob = expf(score - new_max);
        row_max = new_max;
        row_sum = row_sum * rescale + prob;
#pragma unroll
        for (int c = 0; c < LANE_COLS; c++)
            sums[c] *= rescale;
        for (int j = 0; j < WARP && first + j < length; j++) {
            float prob_of_j = __shfl_sync(ALL_LANES, prob, j);
#pragma unroll
            for (int c = 0; c < LANE_COLS; c++) {
                int col = slice + c * WARP + lane;
                if (col < head_dim) sums[c] = fmaf(prob_of_j, (float)values[first + j][key_col + col], sums[c]);
            }
        }
    }
    row_sum = warp_sum(row_sum);
    if (lane == 0) shared.row_max[warp] = row_max, shared.total[warp] = row_sum;
#pragma unroll
    for (int c = 0; c < LANE_COLS; c++)
        shared.out[warp][c * WARP + lane] = sums[c];
    __syncthreads();

    int col = (int)threadIdx.x;
    if (col >= SLICE || slice + col >= head_dim) return;
    float total = 0, sum = 0;
    for (float other : shared.row_max)
        row_max = fmaxf(row_max, other);
    for (int w = 0; w < WARPS; w++) {
        float rescale = expf(shared.row_max[w] - row_max);
        total = fmaf(rescale, shared.total[w], total);
        sum = fmaf(rescale, shared.out[w][col], sum);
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
