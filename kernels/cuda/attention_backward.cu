/* Flash attention, backward. dS is scaled before it is rounded, which keeps it further from fp16's limit.
 * Rows past a sequence's end are zeros with a log_sum_exp and row_dot of 0, so they add nothing to any sum. */
#include "kernels/cuda/attention_products.cuh"

template <int WIDTH> struct d_query_plan : flash_plan<1, 2, 32, 4, 3> {};
template <> struct d_query_plan<80> : flash_plan<1, 1, 32, 2, 3> {};
template <> struct d_query_plan<128> : flash_plan<1, 2, 32, 3, 2> {};

/* Copies of 8 bytes take more registers for their addresses. */
template <int WIDTH, int ACCESS> struct d_key_plan : flash_plan<1, ACCESS == 16 ? 1 : 0, 32, 4, 3> {};
template <int ACCESS> struct d_key_plan<80, ACCESS> : flash_plan<1, 2, 32, 4, 2> {};
template <int ACCESS> struct d_key_plan<128, ACCESS> : flash_plan<1, 0, 32, 3, 2> {};

/* Both kernels have two tiles of their own rows in shared memory, and then two tiles for each stage. */
template <class Plan> constexpr int TILE_ROWS = 2 * Plan::ROWS + Plan::STAGES * 2 * Plan::STEP;

/* Element (held_row(r), held_row(r)), for every lane of the row. */
template <int STRIPS> static __device__ __forceinline__ float diagonal(sums<STRIPS, STRIPS * STRIP> &square, int r) {
    int row = held_row(0);
    float even = square(r, 2 * r), odd = square(r, 2 * r + 1);
    return __shfl_sync(ALL_LANES, row % 2 ? odd : even, row * QUAD + row / 2);
}

/* RoPE's inverse turn of a head that fills its width, since a lane then holds both elements of each pair. Row 0 is at
 * position `own`. */
template <int STRIPS, int WIDTH>
static __device__ __forceinline__ void turn_back(sums<STRIPS, WIDTH> &d, matrix<float> cos_sin, int own, int end) {
    constexpr int HALF = sums<STRIPS, WIDTH>::HELD_COLS / 2;
    if (!cos_sin.data) return;
#pragma unroll
    for (int r = 0; r < d.HELD_ROWS; r++) {
        auto *pairs = reinterpret_cast<const float2 *>(cos_sin[min(own + held_row(r), end - 1)] + held_col(0));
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

/* Owns Q and dO, and streams K and V. O borrows the ring's last stage until the row dots are known. */
template <class Head, class Plan>
static __global__ void __launch_bounds__(FLASH_THREADS, Plan::BLOCKS)
    flash_d_query_kernel(attention_job<typename Head::T> job, attention_grid<Plan::ROWS, owning::queries> grid,
                         dropout_mask mask) {
    constexpr int ROWS = Plan::ROWS, STEP = Plan::STEP, HELD_ROWS = 2 * Plan::STRIPS;
    static_assert(ROWS <= 2 * STEP);
    block_work work = grid.work();
    if (work.is_empty()) return;
    int size = job.head_dim, query_col = work.head * size, key_col = work.head / job.group * size;
    int end = work.length - work.first > ROWS ? work.first + ROWS : work.length;
    tile<Head> queries = {static_cast<char *>(dynamic_shared())}, d_outs = queries.from(ROWS);
    tile<Head> ring = d_outs.from(ROWS), outs = ring.from((Plan::STAGES - 1) * 2 * STEP);
    auto fetch = [&](int position, int stage) {
        tile<Head> keys = ring.from_variable(stage * 2 * STEP);
        fetch_tile<STEP>(keys, work.rows(job.qkv, position, job.keys_col + key_col, size));
        fetch_tile<STEP>(keys.from(STEP), work.rows(job.qkv, position, job.values_col + key_col, size));
    };
    fetch_tile<ROWS>(queries, work.rows(job.qkv, work.first, query_col, size));
    fetch_tile<ROWS>(d_outs, work.rows(job.d_out, work.first, query_col, size));
    fetch_tile<ROWS>(outs, work.rows(job.out, work.first, query_col, size));
    int warp_row = warp_index() * Plan::WARP_ROWS, own = work.first + warp_row;
    int64_t row = (int64_t)work.start + own;
    float log2_total[HELD_ROWS], row_dot[HELD_ROWS];
#pragma unroll
    for (int r = 0; r < HELD_ROWS; r++)
        log2_total[r] = own + held_row(r) < end ? job.log_sum_exp[row + held_row(r)][work.head] : 0;
    start_stream<Plan>(0, end, fetch);

    own_rows<Head, Plan::STRIPS, (Plan::KEPT >= 1)> q(queries.from_variable(warp_row));
    own_rows<Head, Plan::STRIPS, (Plan::KEPT >= 2)> d_out(d_outs.from_variable(warp_row));
    auto row_dots = d_out.template dot<Plan::WARP_ROWS>(outs.from_variable(warp_row));
#pragma unroll
    for (int r = 0; r < HELD_ROWS; r++) {
        log2_total[r] *= LOG2_E;
        row_dot[r] = job.scale * diagonal(row_dots, r);
        if (lane_index() % QUAD == 0 && own + held_row(r) < end)
            job.row_dots[row + held_row(r)][work.head] = row_dot[r];
    }

    query_dropout<Head, Plan::STRIPS> dropout(mask, work, own);
    float kept_scale = Head::DROPS ? job.scale * mask.gain : job.scale;
    sums<Plan::STRIPS, Head::WIDTH> d_q;
    run_stream<Plan>(0, end, fetch, [&](int position, int stage) {
        if (own >= end || position >= own + Plan::WARP_ROWS) return;
        tile<Head> keys = ring.from_variable(stage * 2 * STEP);
        auto scores = q.template dot<STEP>(keys);
        hide_later_keys<owning::queries>(scores, own, position);
        auto d_scores = d_out.template dot<STEP>(keys.from(STEP));
        if constexpr (Head::DROPS) dropout.zero(d_scores, mask, work.head, position);
#pragma unroll
        for (int r = 0; r < HELD_ROWS; r++)
#pragma unroll
            for (int c = 0; c < scores.HELD_COLS; c++) {
                float weight = fast_exp2(fmaf(scores(r, c), job.scale * LOG2_E, -log2_total[r]));
                d_scores(r, c) = weight * fmaf(d_scores(r, c), kept_scale, -row_dot[r]);
            }
        add_weighted(d_q, d_scores, keys);
    });
    if (own >= end) return;
    turn_back(d_q, job.cos_sin, own, end);
    store_sums(work.rows(job.d_qkv, own, query_col, size), d_q, q.shared);
}

/* What a stage holds of its queries besides their tiles. */
template <int STEP, bool DROPS> struct query_totals { float2 log_sum_exp[STEP / 2], row_dot[STEP / 2]; };
template <int STEP> struct query_totals<STEP, true> : query_totals<STEP, false> { int64_t places[STEP]; };

template <class T, int STEP, bool DROPS>
static __device__ __forceinline__ void fetch_totals(query_totals<STEP, DROPS> *to, int first, int head, int present,
                                                    const attention_job<T> &job, const dropout_mask &mask) {
    static_assert(STEP <= FLASH_THREADS);
    int i = (int)threadIdx.x;
    if (i >= STEP) return;
    uint32_t row = (uint32_t)first + i;
    copy_async<4>(reinterpret_cast<float *>(to->log_sum_exp) + i, job.log_sum_exp[row] + head, i < present);
    copy_async<4>(reinterpret_cast<float *>(to->row_dot) + i, job.row_dots[row] + head, i < present);
    if constexpr (DROPS) copy_async<8>(to->places + i, mask.places + row, i < present);
}

/* With a key to each row, turns K Q^T into P^T, and V dO^T into dS^T. Dropout zeroes weights, and leaves their gain
 * to the sum dV; `first_draw` is that of row 0. Each lane makes one query's row key, and the warp shares them. */
template <int STRIPS, int STEP, bool DROPS>
static __device__ __forceinline__ void weigh_queries(sums<STRIPS, STEP> &scores, sums<STRIPS, STEP> &d_scores,
                                                     const query_totals<STEP, DROPS> &totals, float scale,
                                                     const dropout_mask &mask, uint32_t first_draw) {
    static_assert(!DROPS || STEP == WARP);
    uint64_t lane_key = 0;
    if constexpr (DROPS) lane_key = mask.key_at(totals.places[lane_index()]);
    float kept_scale = DROPS ? scale * mask.gain : scale;
#pragma unroll
    for (int c = 0; c < scores.HELD_COLS; c++) {
        int pair = c / 2 * QUAD + lane_index() % QUAD;
        float2 log_sum_exps = totals.log_sum_exp[pair], row_dots = totals.row_dot[pair];
        float log2_total = (c % 2 ? log_sum_exps.y : log_sum_exps.x) * LOG2_E,
              row_dot = c % 2 ? row_dots.y : row_dots.x;
        uint64_t row_key = DROPS ? __shfl_sync(ALL_LANES, lane_key, held_col(c)) : 0;
#pragma unroll
        for (int r = 0; r < scores.HELD_ROWS; r++) {
            bool kept = !DROPS || mask.keeps(row_key, first_draw + held_row(r));
            float weight = fast_exp2(fmaf(scores(r, c), scale * LOG2_E, -log2_total));
            scores(r, c) = kept ? weight : 0;
            d_scores(r, c) = weight * fmaf(kept ? d_scores(r, c) : 0, kept_scale, -row_dot);
        }
    }
}

/* Owns K and V, and streams Q and dO of each query head of the group in turn. The totals follow the tiles. */
template <class Head, class Plan>
static __global__ void __launch_bounds__(FLASH_THREADS, Plan::BLOCKS)
    flash_d_key_kernel(attention_job<typename Head::T> job, attention_grid<Plan::ROWS, owning::keys> grid,
                       dropout_mask mask) {
    constexpr int ROWS = Plan::ROWS, STEP = Plan::STEP;
    block_work work = grid.work();
    if (work.is_empty()) return;
    int size = job.head_dim, end = work.length;
    int key_col = job.keys_col + work.head * size, value_col = job.values_col + work.head * size;
    tile<Head> keys = {static_cast<char *>(dynamic_shared())}, values = keys.from(ROWS);
    tile<Head> ring = values.from(ROWS);
    auto *totals = reinterpret_cast<query_totals<STEP, Head::DROPS> *>(keys.from(TILE_ROWS<Plan>).fixed);
    fetch_tile<ROWS>(keys, work.rows(job.qkv, work.first, key_col, size));
    fetch_tile<ROWS>(values, work.rows(job.qkv, work.first, value_col, size));

    int warp_row = warp_index() * Plan::WARP_ROWS, own = work.first + warp_row;
    sums<Plan::STRIPS, Head::WIDTH> d_k, d_v;
#pragma unroll 1
    for (int head = work.head * job.group; head < (work.head + 1) * job.group; head++) {
        auto fetch = [&](int position, int stage) {
            tile<Head> queries = ring.from_variable(stage * 2 * STEP);
            fetch_tile<STEP>(queries, work.rows(job.qkv, position, head * size, size));
            fetch_tile<STEP>(queries.from(STEP), work.rows(job.d_out, position, head * size, size));
            fetch_totals(totals + stage, work.start + position, head, end - position, job, mask);
        };
        __syncthreads(); /* every warp has left the ring */
        start_stream<Plan>(work.first, end, fetch);
        own_rows<Head, Plan::STRIPS, (Plan::KEPT >= 1)> k(keys.from_variable(warp_row));
        own_rows<Head, Plan::STRIPS, (Plan::KEPT >= 2)> v(values.from_variable(warp_row));
        run_stream<Plan>(work.first, end, fetch, [&](int position, int stage) {
            if (own >= end || position + STEP <= own) return;
            tile<Head> queries = ring.from_variable(stage * 2 * STEP), d_outs = queries.from(STEP);
            auto scores = k.template dot<STEP>(queries);
            auto d_scores = v.template dot<STEP>(d_outs);
            hide_later_keys<owning::keys>(scores, own, position);
            weigh_queries(scores, d_scores, totals[stage], job.scale, mask, lm_attention_draw(head, own));
            add_weighted(d_v, scores, d_outs);
            add_weighted(d_k, d_scores, queries);
        });
    }

    if (own >= end) return;
    if constexpr (Head::DROPS) d_v.multiply(mask.gain);
    store_sums(work.rows(job.d_qkv, own, value_col, size), d_v, values.from_variable(warp_row));
    turn_back(d_k, job.cos_sin, own, end);
    store_sums(work.rows(job.d_qkv, own, key_col, size), d_k, keys.from_variable(warp_row));
}

void lm_cuda_flash_attention_backward(lm_device *device, lm_tensor d_qkv, lm_tensor d_out, const lm_attention_args *a) {
    with_head_format(a, heads_are_aligned(16, a, d_qkv, d_out), [&](auto format) {
        using Head = decltype(format);
        using Queries = d_query_plan<Head::WIDTH>;
        using Keys = d_key_plan<Head::WIDTH, Head::ACCESS>;
        constexpr int QUERY_BYTES = TILE_ROWS<Queries> * tile<Head>::ROW_BYTES;
        constexpr int KEY_BYTES =
            TILE_ROWS<Keys> * tile<Head>::ROW_BYTES + Keys::STAGES * (int)sizeof(query_totals<Keys::STEP, Head::DROPS>);
        static_assert(QUERY_BYTES <= MOST_SHARED_BYTES && KEY_BYTES <= MOST_SHARED_BYTES);

        attention_job<typename Head::T> job(a, d_qkv, d_out);
        bool turns = a->head_dim == Head::WIDTH && a->cos_sin.stride % 2 == 0 &&
                     reinterpret_cast<uintptr_t>(a->cos_sin.data) % sizeof(float2) == 0;
        if (turns) job.cos_sin = matrix_of<float>(a->cos_sin);
        dropout_mask mask(a->dropout);
        attention_grid<Queries::ROWS, owning::queries> by_query(a);
        attention_grid<Keys::ROWS, owning::keys> by_key(a);
        launch(device, "attention_backward (queries)", flash_d_query_kernel<Head, Queries>,
               {by_query.blocks, FLASH_THREADS, QUERY_BYTES}, job, by_query, mask);
        launch(device, "attention_backward (keys)", flash_d_key_kernel<Head, Keys>,
               {by_key.blocks, FLASH_THREADS, KEY_BYTES}, job, by_key, mask);
        if (!turns) lm_rope_backward(device, d_qkv, a);
    });
}
