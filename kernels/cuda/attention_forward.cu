/* Flash attention, forward: a block owns queries, and keeps a running softmax as keys and values stream by. */
#include "kernels/cuda/attention_products.cuh"

/* Short sequences wait on memory, and want many small blocks. In long ones, two strips a warp halve the reads of L2
 * and of shared memory. */
template <int WIDTH> struct forward_plan : flash_plan<1, 1, 32, 4, 4> {};
template <> struct forward_plan<80> : flash_plan<2, 0, 64, 2, 2> {};
template <> struct forward_plan<128> : flash_plan<2, 0, 32, 3, 2> {};
using long_forward_plan = flash_plan<2, 1, 64, 2, 2>; /* for a width of 64 */
constexpr int LONG_MEAN_LENGTH = 512;
/* Dropout takes registers for its row keys and its draws. */
template <int WIDTH> using dropout_forward_plan = flash_plan<1, 1, 32, 3, WIDTH == 64 ? 3 : 2>;

/* Of each held row: the largest score so far, in powers of 2, and this lane's share of the sum of 2^(score - peak). */
template <int STRIPS> struct running_softmax {
    float peak[2 * STRIPS], share[2 * STRIPS];

    __device__ __forceinline__ running_softmax() {
#pragma unroll
        for (int r = 0; r < 2 * STRIPS; r++) {
            peak[r] = -INFINITY;
            share[r] = 0;
        }
    }

    /* Turns dot products into weights, and brings `out` to the new peaks. Every query sees the first key, so a peak is
     * finite from the first step on. */
    template <int COUNT, int WIDTH>
    __device__ __forceinline__ void advance(sums<STRIPS, COUNT> &scores, sums<STRIPS, WIDTH> &out, float to_log2) {
#pragma unroll
        for (int r = 0; r < 2 * STRIPS; r++) {
            float largest = scores(r, 0);
#pragma unroll
            for (int c = 1; c < scores.HELD_COLS; c++)
                largest = fmaxf(largest, scores(r, c));
            largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, 1));
            largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, 2));
            float new_peak = fmaxf(peak[r], largest * to_log2), fade = fast_exp2(peak[r] - new_peak);
            peak[r] = new_peak;
            share[r] *= fade;
#pragma unroll
            for (int c = 0; c < out.HELD_COLS; c++)
                out(r, c) *= fade;
#pragma unroll
            for (int c = 0; c < scores.HELD_COLS; c++) {
                scores(r, c) = fast_exp2(fmaf(scores(r, c), to_log2, -new_peak));
                share[r] += scores(r, c);
            }
        }
    }

    /* Normalises row r of `out`, and gives its log_sum_exp. */
    template <int WIDTH> __device__ __forceinline__ float finish(sums<STRIPS, WIDTH> &out, int r) const {
        constexpr float LN_2 = 0.6931471805599453f;
        float total = share[r] + __shfl_xor_sync(ALL_LANES, share[r], 1);
        total += __shfl_xor_sync(ALL_LANES, total, 2);
        float inverse = __fdividef(1, total);
#pragma unroll
        for (int c = 0; c < out.HELD_COLS; c++)
            out(r, c) *= inverse;
        return fmaf(peak[r], LN_2, logf(total));
    }
};

/* Shared memory: the queries, and then each stage's keys and values. */
template <class Head, class Plan>
static __global__ void __launch_bounds__(FLASH_THREADS, Plan::BLOCKS)
    flash_forward_kernel(attention_job<typename Head::T> job, attention_grid<Plan::ROWS, owning::queries> grid,
                         dropout_mask mask) {
    constexpr int ROWS = Plan::ROWS, STEP = Plan::STEP;
    block_work work = grid.work();
    if (work.is_empty()) return;
    int size = job.head_dim, query_col = work.head * size, key_col = work.head / job.group * size;
    int end = work.length - work.first > ROWS ? work.first + ROWS : work.length;
    tile<Head> queries = {static_cast<char *>(dynamic_shared())}, ring = queries.from(ROWS);
    auto fetch = [&](int position, int stage) {
        tile<Head> keys = ring.from_variable(stage * 2 * STEP);
        fetch_tile<STEP>(keys, work.rows(job.qkv, position, job.keys_col + key_col, size));
        fetch_tile<STEP>(keys.from(STEP), work.rows(job.qkv, position, job.values_col + key_col, size));
    };
    fetch_tile<ROWS>(queries, work.rows(job.qkv, work.first, query_col, size));
    start_stream<Plan>(0, end, fetch);

    int warp_row = warp_index() * Plan::WARP_ROWS, own = work.first + warp_row;
    own_rows<Head, Plan::STRIPS, (Plan::KEPT >= 1)> q(queries.from_variable(warp_row));
    running_softmax<Plan::STRIPS> softmax;
    query_dropout<Head, Plan::STRIPS> dropout(mask, work, own);
    sums<Plan::STRIPS, Head::WIDTH> out;
    run_stream<Plan>(0, end, fetch, [&](int position, int stage) {
        if (own >= end || position >= own + Plan::WARP_ROWS) return;
        tile<Head> keys = ring.from_variable(stage * 2 * STEP);
        auto scores = q.template dot<STEP>(keys);
        hide_later_keys<owning::queries>(scores, own, position);
        softmax.advance(scores, out, job.scale * LOG2_E);
        if constexpr (Head::DROPS) dropout.zero(scores, mask, work.head, position);
        add_weighted(out, scores, keys.from(STEP));
    });

    if (own >= end) return;
    int64_t row = (int64_t)work.start + own;
#pragma unroll
    for (int r = 0; r < out.HELD_ROWS; r++) {
        float log_sum_exp = softmax.finish(out, r);
        if (lane_index() % QUAD == 0 && own + held_row(r) < end)
            job.log_sum_exp[row + held_row(r)][work.head] = log_sum_exp;
    }
    if constexpr (Head::DROPS) out.multiply(mask.gain);
    store_sums(work.rows(job.out, own, query_col, size), out, q.shared);
}

template <class Head, class Plan> static void launch_forward(lm_device *device, const lm_attention_args *a) {
    constexpr int SHARED_BYTES = (Plan::ROWS + Plan::STAGES * 2 * Plan::STEP) * tile<Head>::ROW_BYTES;
    static_assert(SHARED_BYTES <= MOST_SHARED_BYTES);
    attention_grid<Plan::ROWS, owning::queries> grid(a);
    launch(device, "attention", flash_forward_kernel<Head, Plan>, {grid.blocks, FLASH_THREADS, SHARED_BYTES},
           attention_job<typename Head::T>(a), grid, dropout_mask(a->dropout));
}

void lm_cuda_flash_attention(lm_device *device, const lm_attention_args *a) {
    bool is_long = a->qkv.rows >= LONG_MEAN_LENGTH * (a->cu_seqlens.cols - 1);
    with_head_format(a, heads_are_aligned(16, a), [&](auto format) {
        using Head = decltype(format);
        if constexpr (Head::WIDTH == 64 && Head::ACCESS == 16)
            if (is_long) return launch_forward<Head, long_forward_plan>(device, a);
        using Plan = std::conditional_t<Head::DROPS, dropout_forward_plan<Head::WIDTH>, forward_plan<Head::WIDTH>>;
        launch_forward<Head, Plan>(device, a);
    });
}
