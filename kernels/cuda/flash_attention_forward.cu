/* In flash attention's forward pass a block owns a tile of queries, and keeps an online softmax as it loops over the
 * keys and values. */
#include "kernels/cuda/flash_attention_mma.cuh"

/* Short sequences wait on memory, and want many small blocks. In long ones, two strips a warp halve the reads of L2
 * and of shared memory. */
template <int WIDTH> struct forward_config : flash_config<1, 1, 32, 4, 4> {};
template <> struct forward_config<80> : flash_config<2, 0, 64, 2, 2> {};
template <> struct forward_config<128> : flash_config<2, 0, 32, 3, 2> {};
using long_forward_config = flash_config<2, 1, 64, 2, 2>; /* This serves only a width of 64. */
constexpr int LONG_MEAN_LENGTH = 512;
/* Dropout takes registers for its row keys and its draws. */
template <int WIDTH> using dropout_forward_config = flash_config<1, 1, 32, 3, WIDTH == 64 ? 3 : 2>;

/* For each row of a lane's fragments, row_max is the largest score so far, in base 2, and row_sum is this lane's part
 * of the sum of 2^(score - row_max). */
template <int STRIPS> struct online_softmax {
    float row_max[2 * STRIPS], row_sum[2 * STRIPS];

    __device__ __forceinline__ online_softmax() {
#pragma unroll
        for (int r = 0; r < 2 * STRIPS; r++) {
            row_max[r] = -INFINITY;
            row_sum[r] = 0;
        }
    }

    /* This replaces dot products with unnormalised probabilities, and rescales `out` to the new row_max. Every query
     * sees the first key, so row_max is finite from the first step on. */
    template <int COUNT, int WIDTH>
    __device__ __forceinline__ void advance(accumulator<STRIPS, COUNT> &scores, accumulator<STRIPS, WIDTH> &out,
                                            float to_log2) {
#pragma unroll
        for (int r = 0; r < 2 * STRIPS; r++) {
            float largest = scores(r, 0);
#pragma unroll
            for (int c = 1; c < scores.FRAGMENT_COLS; c++)
                largest = fmaxf(largest, scores(r, c));
            largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, 1));
            largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, 2));
            float new_max = fmaxf(row_max[r], largest * to_log2), rescale = fast_exp2(row_max[r] - new_max);
            row_max[r] = new_max;
            row_sum[r] *= rescale;
#pragma unroll
            for (int c = 0; c < out.FRAGMENT_COLS; c++)
                out(r, c) *= rescale;
#pragma unroll
            for (int c = 0; c < scores.FRAGMENT_COLS; c++) {
                scores(r, c) = fast_exp2(fmaf(scores(r, c), to_log2, -new_max));
                row_sum[r] += scores(r, c);
            }
        }
    }

    /* This normalises row r of `out`, and returns its log_sum_exp. */
    template <int WIDTH> __device__ __forceinline__ float finish(accumulator<STRIPS, WIDTH> &out, int r) const {
        constexpr float LN_2 = 0.6931471805599453f;
        float total = row_sum[r] + __shfl_xor_sync(ALL_LANES, row_sum[r], 1);
        total += __shfl_xor_sync(ALL_LANES, total, 2);
        float inverse = __fdividef(1, total);
#pragma unroll
        for (int c = 0; c < out.FRAGMENT_COLS; c++)
            out(r, c) *= inverse;
        return fmaf(row_max[r], LN_2, logf(total));
    }
};

/* Shared memory holds the queries, and then each stage's keys and values. */
template <class Head, class Config>
static __global__ void __launch_bounds__(FLASH_THREADS, Config::BLOCKS)
    flash_forward_kernel(attention_job<typename Head::T> job, attention_grid<Config::ROWS, owning::queries> grid,
                         dropout_mask mask) {
    constexpr int ROWS = Config::ROWS, STEP = Config::STEP;
    block_work work = grid.work();
    if (work.is_empty()) return;
    int head_dim = job.head_dim, query_col = work.head * head_dim, key_col = work.head / job.group * head_dim;
    int end = work.length - work.first > ROWS ? work.first + ROWS : work.length;
    tile<Head> queries = {static_cast<char *>(dynamic_shared())}, ring = queries.from(ROWS);
    auto fetch = [&](int position, int stage) {
        tile<Head> keys = ring.from_variable(stage * 2 * STEP);
        fetch_tile<STEP>(keys, work.rows(job.qkv, position, job.keys_col + key_col, head_dim));
        fetch_tile<STEP>(keys.from(STEP), work.rows(job.qkv, position, job.values_col + key_col, head_dim));
    };
    fetch_tile<ROWS>(queries, work.rows(job.qkv, work.first, query_col, head_dim));
    start_pipeline<Config>(0, end, fetch);

    int warp_row = warp_index() * Config::WARP_ROWS, warp_position = work.first + warp_row;
    own_rows<Head, Config::STRIPS, (Config::KEPT >= 1)> q(queries.from_variable(warp_row));
    online_softmax<Config::STRIPS> softmax;
    query_dropout<Head, Config::STRIPS> dropout(mask, work, warp_position);
    accumulator<Config::STRIPS, Head::WIDTH> out;
    run_pipeline<Config>(0, end, fetch, [&](int position, int stage) {
        if (warp_position >= end || position >= warp_position + Config::WARP_ROWS) return;
        tile<Head> keys = ring.from_variable(stage * 2 * STEP);
        auto scores = q.template dot<STEP>(keys);
        apply_causal_mask<owning::queries>(scores, warp_position, position);
        softmax.advance(scores, out, job.scale * LOG2_E);
        if constexpr (Head::DROPS) dropout.zero(scores, mask, work.head, position);
        accumulate_matmul(out, scores, keys.from(STEP));
    });

    if (warp_position >= end) return;
    int64_t row = (int64_t)work.start + warp_position;
#pragma unroll
    for (int r = 0; r < out.FRAGMENT_ROWS; r++) {
        float log_sum_exp = softmax.finish(out, r);
        if (lane_index() % QUAD == 0 && warp_position + fragment_row(r) < end)
            job.log_sum_exp[row + fragment_row(r)][work.head] = log_sum_exp;
    }
    if constexpr (Head::DROPS) out.multiply(mask.keep_scale);
    store_accumulator(work.rows(job.out, warp_position, query_col, head_dim), out, q.shared);
}

template <class Head, class Config> static void launch_forward(lm_device *device, const lm_attention_args *a) {
    constexpr int SHARED_BYTES = (Config::ROWS + Config::STAGES * 2 * Config::STEP) * tile<Head>::ROW_BYTES;
    static_assert(SHARED_BYTES <= MOST_SHARED_BYTES);
    attention_grid<Config::ROWS, owning::queries> grid(a);
    launch(device, "attention", flash_forward_kernel<Head, Config>, {grid.blocks, FLASH_THREADS, SHARED_BYTES},
           attention_job<typename Head::T>(a), grid, dropout_mask(a->dropout));
}

void lm_cuda_flash_attention(lm_device *device, const lm_attention_args *a) {
    bool is_long = a->qkv.rows >= LONG_MEAN_LENGTH * (a->cu_seqlens.cols - 1);
    with_head_format(a, heads_are_aligned(16, a), [&](auto format) {
        using Head = decltype(format);
        if constexpr (Head::WIDTH == 64 && Head::ACCESS == 16)
            if (is_long) return launch_forward<Head, long_forward_config>(device, a);
        using Config =
            std::conditional_t<Head::DROPS, dropout_forward_config<Head::WIDTH>, forward_config<Head::WIDTH>>;
        launch_forward<Head, Config>(device, a);
    });
}
