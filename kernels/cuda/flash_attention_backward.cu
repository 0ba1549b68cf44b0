/* Flash attention's backward pass is one kernel for dQ and one for dK and dV. dS is scaled before it is rounded, which
 * keeps it further from fp16's limit. Rows past a sequence's end are zeros with a log_sum_exp and a delta of 0, so they
 * add nothing to any sum. */
#include "kernels/cuda/flash_attention_mma.cuh"

template <int WIDTH> struct d_query_config : flash_config<1, 2, 32, 4, 3> {};
template <> struct d_query_config<80> : flash_config<1, 1, 32, 2, 3> {};
template <> struct d_query_config<128> : flash_config<1, 2, 32, 3, 2> {};

/* Copies of 8 bytes take more registers for their addresses. */
template <int WIDTH, int ACCESS> struct d_key_config : flash_config<1, ACCESS == 16 ? 1 : 0, 32, 4, 3> {};
template <int ACCESS> struct d_key_config<80, ACCESS> : flash_config<1, 2, 32, 4, 2> {};
template <int ACCESS> struct d_key_config<128, ACCESS> : flash_config<1, 0, 32, 3, 2> {};

/* Both kernels have two tiles of their own rows in shared memory, and then two tiles for each stage. */
template <class Config> constexpr int TILE_ROWS = 2 * Config::ROWS + Config::STAGES * 2 * Config::STEP;

/* Every lane of the row gets the diagonal element (fragment_row(r), fragment_row(r)). */
template <int STRIPS>
static __device__ __forceinline__ float diagonal(accumulator<STRIPS, STRIPS * STRIP> &square, int r) {
    int row = fragment_row(0);
    float even = square(r, 2 * r), odd = square(r, 2 * r + 1);
    return __shfl_sync(ALL_LANES, row % 2 ? odd : even, row * QUAD + row / 2);
}

/* This applies RoPE's inverse rotation in registers. The head must fill its width, since a lane then holds both
 * elements of each pair. Row 0 is at `warp_position` in its sequence. */
template <int STRIPS, int WIDTH>
static __device__ __forceinline__ void rope_backward(accumulator<STRIPS, WIDTH> &d, matrix<float> cos_sin,
                                                     int warp_position, int end) {
    constexpr int HALF = accumulator<STRIPS, WIDTH>::FRAGMENT_COLS / 2;
    if (!cos_sin.data) return;
#pragma unroll
    for (int r = 0; r < d.FRAGMENT_ROWS; r++) {
        auto *pairs =
            reinterpret_cast<const float2 *>(cos_sin[min(warp_position + fragment_row(r), end - 1)] + fragment_col(0));
#pragma unroll
        for (int c = 0; c < HALF; c += 2) {
            int pair = c / 2 * QUAD;
            float2 cosines = pairs[pair], sines = pairs[pair + WIDTH / 4];
#pragma unroll
            for (int k = c; k < c + 2; k++) {
                float cosine = k == c ? cosines.x : cosines.y, sine = k == c ? sines.x : sines.y;
                float first = d(r, k), second = d(r, k + HALF);
                d(r, k) = first * cosine + second * sine;
                d(r, k + HALF) = second * cosine - first * sine;
            }
        }
    }
}

/* A block owns tiles of Q and dO, and loops over K and V. O borrows the ring's last stage until the deltas are
 * known. */
template <class Head, class Config>
static __global__ void __launch_bounds__(FLASH_THREADS, Config::BLOCKS)
    flash_d_query_kernel(attention_job<typename Head::T> job, attention_grid<Config::ROWS, owning::queries> grid,
                         dropout_mask mask) {
    constexpr int ROWS = Config::ROWS, STEP = Config::STEP, FRAGMENT_ROWS = 2 * Config::STRIPS;
    static_assert(ROWS <= 2 * STEP);
    block_work work = grid.work();
    if (work.is_empty()) return;
    int head_dim = job.head_dim, query_col = work.head * head_dim, key_col = work.head / job.group * head_dim;
    int end = work.length - work.first > ROWS ? work.first + ROWS : work.length;
    tile<Head> queries = {static_cast<char *>(dynamic_shared())}, d_outs = queries.from(ROWS);
    tile<Head> ring = d_outs.from(ROWS), outs = ring.from((Config::STAGES - 1) * 2 * STEP);
    auto fetch = [&](int position, int stage) {
        tile<Head> keys = ring.from_variable(stage * 2 * STEP);
        fetch_tile<STEP>(keys, work.rows(job.qkv, position, job.keys_col + key_col, head_dim));
        fetch_tile<STEP>(keys.from(STEP), work.rows(job.qkv, position, job.values_col + key_col, head_dim));
    };
    fetch_tile<ROWS>(queries, work.rows(job.qkv, work.first, query_col, head_dim));
    fetch_tile<ROWS>(d_outs, work.rows(job.d_out, work.first, query_col, head_dim));
    fetch_tile<ROWS>(outs, work.rows(job.out, work.first, query_col, head_dim));
    int warp_row = warp_index() * Config::WARP_ROWS, warp_position = work.first + warp_row;
    int64_t row = (int64_t)work.start + warp_position;
    float log2_sum_exp[FRAGMENT_ROWS], delta[FRAGMENT_ROWS];
#pragma unroll
    for (int r = 0; r < FRAGMENT_ROWS; r++)
        log2_sum_exp[r] = warp_position + fragment_row(r) < end ? job.log_sum_exp[row + fragment_row(r)][work.head] : 0;
    start_pipeline<Config>(0, end, fetch);

    own_rows<Head, Config::STRIPS, (Config::KEPT >= 1)> q(queries.from_variable(warp_row));
    own_rows<Head, Config::STRIPS, (Config::KEPT >= 2)> d_out(d_outs.from_variable(warp_row));
    auto deltas = d_out.template dot<Config::WARP_ROWS>(outs.from_variable(warp_row));
#pragma unroll
    for (int r = 0; r < FRAGMENT_ROWS; r++) {
        log2_sum_exp[r] *= LOG2_E;
        delta[r] = job.scale * diagonal(deltas, r);
        if (lane_index() % QUAD == 0 && warp_position + fragment_row(r) < end)
            job.deltas[row + fragment_row(r)][work.head] = delta[r];
    }

    query_dropout<Head, Config::STRIPS> dropout(mask, work, warp_position);
    float kept_scale = Head::DROPS ? job.scale * mask.keep_scale : job.scale;
    accumulator<Config::STRIPS, Head::WIDTH> d_q;
    run_pipeline<Config>(0, end, fetch, [&](int position, int stage) {
        if (warp_position >= end || position >= warp_position + Config::WARP_ROWS) return;
        tile<Head> keys = ring.from_variable(stage * 2 * STEP);
        auto scores = q.template dot<STEP>(keys);
        apply_causal_mask<owning::queries>(scores, warp_position, position);
        auto d_scores = d_out.template dot<STEP>(keys.from(STEP));
        if constexpr (Head::DROPS) dropout.zero(d_scores, mask, work.head, position);
#pragma unroll
        for (int r = 0; r < FRAGMENT_ROWS; r++)
#pragma unroll
            for (int c = 0; c < scores.FRAGMENT_COLS; c++) {
                float prob = fast_exp2(fmaf(scores(r, c), job.scale * LOG2_E, -log2_sum_exp[r]));
                d_scores(r, c) = prob * fmaf(d_scores(r, c), kept_scale, -delta[r]);
            }
        accumulate_matmul(d_q, d_scores, keys);
    });
    if (warp_position >= end) return;
    rope_backward(d_q, job.cos_sin, warp_position, end);
    store_accumulator(work.rows(job.d_qkv, warp_position, query_col, head_dim), d_q, q.shared);
}

/* A stage holds these values of its queries beside their tiles. */
template <int STEP, bool DROPS> struct softmax_stats { float2 log_sum_exp[STEP / 2], delta[STEP / 2]; };
template <int STEP> struct softmax_stats<STEP, true> : softmax_stats<STEP, false> { int64_t token_index[STEP]; };

template <class T, int STEP, bool DROPS>
static __device__ __forceinline__ void fetch_stats(softmax_stats<STEP, DROPS> *to, int first, int head, int present,
                                                   const attention_job<T> &job, const dropout_mask &mask) {
    static_assert(STEP <= FLASH_THREADS);
    int i = (int)threadIdx.x;
    if (i >= STEP) return;
    uint32_t row = (uint32_t)first + i;
    copy_async<4>(reinterpret_cast<float *>(to->log_sum_exp) + i, job.log_sum_exp[row] + head, i < present);
    copy_async<4>(reinterpret_cast<float *>(to->delta) + i, job.deltas[row] + head, i < present);
    if constexpr (DROPS) copy_async<8>(to->token_index + i, mask.token_index + row, i < present);
}

/* With a key to each row, this replaces K Q^T with P^T, and V dO^T with dS^T. Dropout only zeroes probabilities here,
 * and its scale is applied to the sum dV. `first_draw` is that of row 0. Each lane makes one query's row key, and the
 * warp shares them. */
template <int STRIPS, int STEP, bool DROPS>
static __device__ __forceinline__ void
softmax_backward(accumulator<STRIPS, STEP> &scores, accumulator<STRIPS, STEP> &d_scores,
                 const softmax_stats<STEP, DROPS> &stats, float scale, const dropout_mask &mask, uint32_t first_draw) {
    static_assert(!DROPS || STEP == WARP);
    uint64_t lane_key = 0;
    if constexpr (DROPS) lane_key = mask.key_at(stats.token_index[lane_index()]);
    float kept_scale = DROPS ? scale * mask.keep_scale : scale;
#pragma unroll
    for (int c = 0; c < scores.FRAGMENT_COLS; c++) {
        int pair = c / 2 * QUAD + lane_index() % QUAD;
        float2 log_sum_exps = stats.log_sum_exp[pair], deltas = stats.delta[pair];
        float log2_sum_exp = (c % 2 ? log_sum_exps.y : log_sum_exps.x) * LOG2_E, delta = c % 2 ? deltas.y : deltas.x;
        uint64_t row_key = DROPS ? __shfl_sync(ALL_LANES, lane_key, fragment_col(c)) : 0;
#pragma unroll
        for (int r = 0; r < scores.FRAGMENT_ROWS; r++) {
            bool kept = !DROPS || mask.keeps(row_key, first_draw + fragment_row(r));
            float prob = fast_exp2(fmaf(scores(r, c), scale * LOG2_E, -log2_sum_exp));
            scores(r, c) = kept ? prob : 0;
            d_scores(r, c) = prob * fmaf(kept ? d_scores(r, c) : 0, kept_scale, -delta);
        }
    }
}

/* A block owns tiles of K and V, and loops over Q and dO of each query head in the group. In shared memory the
 * softmax_stats follow the tiles. */
template <class Head, class Config>
static __global__ void __launch_bounds__(FLASH_THREADS, Config::BLOCKS)
    flash_d_key_kernel(attention_job<typename Head::T> job, attention_grid<Config::ROWS, owning::keys> grid,
                       dropout_mask mask) {
    constexpr int ROWS = Config::ROWS, STEP = Config::STEP;
    block_work work = grid.work();
    if (work.is_empty()) return;
    int head_dim = job.head_dim, end = work.length;
    int key_col = job.keys_col + work.head * head_dim, value_col = job.values_col + work.head * head_dim;
    tile<Head> keys = {static_cast<char *>(dynamic_shared())}, values = keys.from(ROWS);
    tile<Head> ring = values.from(ROWS);
    auto *stats = reinterpret_cast<softmax_stats<STEP, Head::DROPS> *>(keys.from(TILE_ROWS<Config>).fixed);
    fetch_tile<ROWS>(keys, work.rows(job.qkv, work.first, key_col, head_dim));
    fetch_tile<ROWS>(values, work.rows(job.qkv, work.first, value_col, head_dim));

    int warp_row = warp_index() * Config::WARP_ROWS, warp_position = work.first + warp_row;
    accumulator<Config::STRIPS, Head::WIDTH> d_k, d_v;
#pragma unroll 1
    for (int head = work.head * job.group; head < (work.head + 1) * job.group; head++) {
        auto fetch = [&](int position, int stage) {
            tile<Head> queries = ring.from_variable(stage * 2 * STEP);
            fetch_tile<STEP>(queries, work.rows(job.qkv, position, head * head_dim, head_dim));
            fetch_tile<STEP>(queries.from(STEP), work.rows(job.d_out, position, head * head_dim, head_dim));
            fetch_stats(stats + stage, work.start + position, head, end - position, job, mask);
        };
        __syncthreads(); /* Every warp has finished with the ring. */
        start_pipeline<Config>(work.first, end, fetch);
        own_rows<Head, Config::STRIPS, (Config::KEPT >= 1)> k(keys.from_variable(warp_row));
        own_rows<Head, Config::STRIPS, (Config::KEPT >= 2)> v(values.from_variable(warp_row));
        run_pipeline<Config>(work.first, end, fetch, [&](int position, int stage) {
            if (warp_position >= end || position + STEP <= warp_position) return;
            tile<Head> queries = ring.from_variable(stage * 2 * STEP), d_outs = queries.from(STEP);
            auto scores = k.template dot<STEP>(queries);
            auto d_scores = v.template dot<STEP>(d_outs);
            apply_causal_mask<owning::keys>(scores, warp_position, position);
            softmax_backward(scores, d_scores, stats[stage], job.scale, mask, lm_attention_draw(head, warp_position));
            accumulate_matmul(d_v, scores, d_outs);
            accumulate_matmul(d_k, d_scores, queries);
        });
    }

    if (warp_position >= end) return;
    if constexpr (Head::DROPS) d_v.multiply(mask.keep_scale);
    store_accumulator(work.rows(job.d_qkv, warp_position, value_col, head_dim), d_v, values.from_variable(warp_row));
    rope_backward(d_k, job.cos_sin, warp_position, end);
    store_accumulator(work.rows(job.d_qkv, warp_position, key_col, head_dim), d_k, keys.from_variable(warp_row));
}

void lm_cuda_flash_attention_backward(lm_device *device, lm_tensor d_qkv, lm_tensor d_out, const lm_attention_args *a) {
    with_head_format(a, heads_are_aligned(16, a, d_qkv, d_out), [&](auto format) {
        using Head = decltype(format);
        using Queries = d_query_config<Head::WIDTH>;
        using Keys = d_key_config<Head::WIDTH, Head::ACCESS>;
        constexpr int QUERY_BYTES = TILE_ROWS<Queries> * tile<Head>::ROW_BYTES;
        constexpr int KEY_BYTES = TILE_ROWS<Keys> * tile<Head>::ROW_BYTES +
                                  Keys::STAGES * (int)sizeof(softmax_stats<Keys::STEP, Head::DROPS>);
        static_assert(QUERY_BYTES <= MOST_SHARED_BYTES && KEY_BYTES <= MOST_SHARED_BYTES);

        attention_job<typename Head::T> job(a, d_qkv, d_out);
        bool fuses_rope = a->head_dim == Head::WIDTH && a->cos_sin.stride % 2 == 0 &&
                          reinterpret_cast<uintptr_t>(a->cos_sin.data) % sizeof(float2) == 0;
        if (fuses_rope) job.cos_sin = matrix_of<float>(a->cos_sin);
        dropout_mask mask(a->dropout);
        attention_grid<Queries::ROWS, owning::queries> by_query(a);
        attention_grid<Keys::ROWS, owning::keys> by_key(a);
        launch(device, "attention_backward (queries)", flash_d_query_kernel<Head, Queries>,
               {by_query.blocks, FLASH_THREADS, QUERY_BYTES}, job, by_query, mask);
        launch(device, "attention_backward (keys)", flash_d_key_kernel<Head, Keys>,
               {by_key.blocks, FLASH_THREADS, KEY_BYTES}, job, by_key, mask);
        if (!fuses_rope) lm_rope_backward(device, d_qkv, a);
    });
}
