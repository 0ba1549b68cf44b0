/* This file chooses between flash attention on tensor cores and a fallback in fp32 arithmetic, which takes any type,
 * head size and alignment. In the fallback a block owns 32 rows and loops over the others 32 at a time, with an online
 * softmax. Heads pass through shared memory in slices of 64 columns, and each slice of a result recomputes the
 * probabilities. */
#include "kernels/cuda/attention.cuh"

constexpr int THREADS = 128;
/* In a tile of scores, a lane takes one of the other rows and WARP_ROWS of the block's own. In a slice of results it
 * takes the same own rows and LANE_COLS columns. */
constexpr int ROWS = WARP;
constexpr int WARP_ROWS = ROWS * WARP / THREADS;
constexpr int LANE_COLS = 2, SLICE = LANE_COLS * WARP;

/* Rows are an odd number of 16-byte vectors apart, so that lanes read different rows from different banks. */
struct slices {
    float4 own[ROWS][SLICE / 4 + 1], other[ROWS][SLICE / 4 + 1];
};

static __device__ __forceinline__ int own_row(int r) {
    return (int)(threadIdx.x / WARP) * WARP_ROWS + r;
}

static __device__ __forceinline__ float &element(float4 *row, int col) {
    return reinterpret_cast<float *>(row)[col];
}

/* Zeros stand for the rows past the sequence, and fill the head's last vector. */
template <class T>
static __device__ __forceinline__ void stage_slice(float4 (*to)[SLICE / 4 + 1], head_rows<T> from, int slice) {
    int col = (int)(threadIdx.x % SLICE), first = (int)(threadIdx.x / SLICE);
    if (slice + col / 4 * 4 >= from.head_dim) return;
    int present = slice + col < from.head_dim ? from.count : 0;
    const T *at = from[first] + slice + col;
    int64_t jump = from.tensor.stride * (THREADS / SLICE);
#pragma unroll 8
    for (int down = 0; down < ROWS; down += THREADS / SLICE, at += jump)
        element(to[first + down], col) = first + down < present ? (float)*at : 0;
}

static __device__ __forceinline__ float add_dot(float sum, float4 a, float4 b) {
    return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

/* This sets dots[r] = own[own_row(r)] . others[lane]. */
template <class T>
static __device__ __forceinline__ void dot_products(float (&dots)[WARP_ROWS], head_rows<T> own, head_rows<T> others) {
    slices &shared = *static_cast<slices *>(dynamic_shared());
#pragma unroll
    for (int r = 0; r < WARP_ROWS; r++)
        dots[r] = 0;
#pragma unroll 1
    for (int slice = 0; slice < own.head_dim; slice += SLICE) {
        __syncthreads();
        stage_slice(shared.own, own, slice);
        stage_slice(shared.other, others, slice);
        __syncthreads();
        if (own_row(0) >= own.count) continue;
#pragma unroll 1
        for (int i = 0; i < SLICE / 4 && slice + 4 * i < own.head_dim; i++) {
            float4 other = shared.other[lane_index()][i];
#pragma unroll
            for (int r = 0; r < WARP_ROWS; r++)
                dots[r] = add_dot(dots[r], shared.own[own_row(r)][i], other);
        }
    }
}

/* This adds the sum over lanes j of (lane j's probs[r]) * others[j][slice + c * WARP + lane] to total[r][c]. */
template <class T>
static __device__ __forceinline__ void accumulate_matmul(float (&total)[WARP_ROWS][LANE_COLS],
                                                         const float (&probs)[WARP_ROWS], head_rows<T> others,
                                                         int slice) {
    slices &shared = *static_cast<slices *>(dynamic_shared());
    __syncthreads();
#pragma unroll
    for (int r = 0; r < WARP_ROWS; r++)
        element(shared.own[own_row(r)], lane_index()) = probs[r];
    stage_slice(shared.other, others, slice);
    __syncthreads();
    if (slice + lane_index() >= others.head_dim) return;
#pragma unroll 1
    for (int j = 0; j < ROWS && j < others.count; j += 4) {
        float4 down[LANE_COLS] = {};
#pragma unroll
        for (int c = 0; c < LANE_COLS; c++) {
            int col = c * WARP + lane_index();
            if (slice + col < others.head_dim)
                down[c] = {element(shared.other[j], col), element(shared.other[j + 1], col),
                           element(shared.other[j + 2], col), element(shared.other[j + 3], col)};
        }
#pragma unroll
        for (int r = 0; r < WARP_ROWS; r++) {
            float4 along = shared.own[own_row(r)][j / 4];
#pragma unroll
            for (int c = 0; c < LANE_COLS; c++)
                total[r][c] = add_dot(total[r][c], along, down[c]);
        }
    }
}

template <class T>
static __device__ __forceinline__ void store_slice(head_rows<T> to, const float (&results)[WARP_ROWS][LANE_COLS],
                                                   int slice) {
#pragma unroll
    for (int r = 0; r < WARP_ROWS; r++)
#pragma unroll
        for (int c = 0; c < LANE_COLS; c++) {
            int col = slice + c * WARP + lane_index();
            if (own_row(r) < to.count && col < to.head_dim) to[own_row(r)][col] = (T)results[r][c];
        }
}

/* This applies dropout to a tile of probabilities or of their gradients, whose other rows begin at `position`. */
template <owning OWNED>
static __device__ __forceinline__ void drop(float (&values)[WARP_ROWS], const dropout_mask &mask, block_work work,
                                            int head, int position) {
    if (!mask.token_index) return;
    constexpr bool OWNS_QUERIES = OWNED == owning::queries;
    uint64_t lane_key = work.row_key(mask, (OWNS_QUERIES ? work.first : position) + lane_index());
#pragma unroll
    for (int r = 0; r < WARP_ROWS; r++) {
        uint64_t row_key = OWNS_QUERIES ? __shfl_sync(ALL_LANES, lane_key, own_row(r)) : lane_key;
        int key_position = OWNS_QUERIES ? position + lane_index() : work.first + own_row(r);
        values[r] *= mask.factor(row_key, lm_attention_draw(head, key_position));
    }
}

template <class T>
static __global__ void __launch_bounds__(THREADS, 2)
    simple_forward_kernel(attention_job<T> job, attention_grid<ROWS, owning::queries> grid, dropout_mask mask) {
    block_work work = grid.work();
    if (work.is_empty()) return;
    int head_dim = job.head_dim, query_col = work.head * head_dim, key_col = work.head / job.group * head_dim;
    head_rows<T> queries = work.rows(job.qkv, work.first, query_col, head_dim);
    for (int slice = 0; slice < head_dim; slice += SLICE) {
        float out[WARP_ROWS][LANE_COLS] = {}, row_sum[WARP_ROWS] = {}, row_max[WARP_ROWS], probs[WARP_ROWS];
#pragma unroll
        for (int r = 0; r < WARP_ROWS; r++)
            row_max[r] = -INFINITY;
        for (int position = 0; position <= work.first; position += ROWS) {
            dot_products(probs, queries, work.rows(job.qkv, position, job.keys_col + key_col, head_dim));
#pragma unroll
            for (int r = 0; r < WARP_ROWS; r++) {
                float score = position + lane_index() <= work.first + own_row(r) ? probs[r] * job.scale : -INFINITY;
                float new_max = fmaxf(row_max[r], warp_max(score)), rescale = expf(row_max[r] - new_max);
                row_max[r] = new_max;
                probs[r] = expf(score - new_max);
                row_sum[r] = row_sum[r] * rescale + probs[r];
#pragma unroll
                for (int c = 0; c < LANE_COLS; c++)
                    out[r][c] *= rescale;
            }
            drop<owning::queries>(probs, mask, work, work.head, position);
            accumulate_matmul(out, probs, work.rows(job.qkv, position, job.values_col + key_col, head_dim), slice);
        }
#pragma unroll
        for (int r = 0; r < WARP_ROWS; r++) {
            float total = warp_sum(row_sum[r]);
#pragma unroll
            for (int c = 0; c < LANE_COLS; c++)
                out[r][c] /= total;
            if (lane_index() == 0 && own_row(r) < queries.count)
                job.log_sum_exp[work.start + work.first + own_row(r)][work.head] = row_max[r] + logf(total);
        }
        store_slice(work.rows(job.out, work.first, query_col, head_dim), out, slice);
    }
}

template <class T>
static __global__ void __launch_bounds__(THREADS, 2)
    simple_d_query_kernel(attention_job<T> job, attention_grid<ROWS, owning::queries> grid, dropout_mask mask) {
    block_work work = grid.work();
    if (work.is_empty()) return;
    int head_dim = job.head_dim, query_col = work.head * head_dim, key_col = work.head / job.group * head_dim;
    head_rows<T> queries = work.rows(job.qkv, work.first, query_col, head_dim);
    head_rows<T> d_outs = work.rows(job.d_out, work.first, query_col, head_dim);
    float log_sum_exp[WARP_ROWS], delta[WARP_ROWS], scores[WARP_ROWS], d_scores[WARP_ROWS];
    /* delta is summed as dO V^T is, so that the two cancel exactly where one key has all the probability. */
    dot_products(delta, d_outs, work.rows(job.out, work.first, query_col, head_dim));
#pragma unroll
    for (int r = 0; r < WARP_ROWS; r++) {
        int64_t row = (int64_t)work.start + work.first + own_row(r);
        bool present = own_row(r) < queries.count;
        log_sum_exp[r] = present ? job.log_sum_exp[row][work.head] : 0;
        delta[r] = __shfl_sync(ALL_LANES, delta[r], own_row(r));
        if (present && lane_index() == 0) job.deltas[row][work.head] = delta[r];
    }
    for (int slice = 0; slice < head_dim; slice += SLICE) {
        float d_q[WARP_ROWS][LANE_COLS] = {};
        for (int position = 0; position <= work.first; position += ROWS) {
            head_rows<T> keys = work.rows(job.qkv, position, job.keys_col + key_col, head_dim);
            dot_products(scores, queries, keys);
            dot_products(d_scores, d_outs, work.rows(job.qkv, position, job.values_col + key_col, head_dim));
            drop<owning::queries>(d_scores, mask, work, work.head, position);
#pragma unroll
            for (int r = 0; r < WARP_ROWS; r++) {
                float score = position + lane_index() <= work.first + own_row(r) ? scores[r] * job.scale : -INFINITY;
                d_scores[r] = expf(score - log_sum_exp[r]) * (d_scores[r] - delta[r]) * job.scale;
            }
            accumulate_matmul(d_q, d_scores, keys, slice);
        }
        store_slice(work.rows(job.d_qkv, work.first, query_col, head_dim), d_q, slice);
    }
}

template <class T>
static __global__ void __launch_bounds__(THREADS, 2)
    simple_d_key_kernel(attention_job<T> job, attention_grid<ROWS, owning::keys> grid, dropout_mask mask) {
    block_work work = grid.work();
    if (work.is_empty()) return;
    int head_dim = job.head_dim, key_col = job.keys_col + work.head * head_dim,
        value_col = job.values_col + work.head * head_dim;
    for (int slice = 0; slice < head_dim; slice += SLICE) {
        float d_k[WARP_ROWS][LANE_COLS] = {}, d_v[WARP_ROWS][LANE_COLS] = {}, probs[WARP_ROWS], d_scores[WARP_ROWS];
        for (int head = work.head * job.group; head < (work.head + 1) * job.group; head++)
            for (int position = work.first; position < work.length; position += ROWS) {
                head_rows<T> queries = work.rows(job.qkv, position, head * head_dim, head_dim);
                head_rows<T> d_outs = work.rows(job.d_out, position, head * head_dim, head_dim);
                dot_products(probs, work.rows(job.qkv, work.first, key_col, head_dim), queries);
                dot_products(d_scores, work.rows(job.qkv, work.first, value_col, head_dim), d_outs);
                drop<owning::keys>(d_scores, mask, work, head, position);
                int query = position + lane_index();
                float log_sum_exp = query < work.length ? job.log_sum_exp[work.start + query][head] : 0;
                float delta = query < work.length ? job.deltas[work.start + query][head] : 0;
#pragma unroll
                for (int r = 0; r < WARP_ROWS; r++) {
                    float score = work.first + own_row(r) <= query ? probs[r] * job.scale : -INFINITY;
                    probs[r] = expf(score - log_sum_exp);
                    d_scores[r] = probs[r] * (d_scores[r] - delta) * job.scale;
                }
                drop<owning::keys>(probs, mask, work, head, position);
                accumulate_matmul(d_v, probs, d_outs, slice);
                accumulate_matmul(d_k, d_scores, queries, slice);
            }
        store_slice(work.rows(job.d_qkv, work.first, key_col, head_dim), d_k, slice);
        store_slice(work.rows(job.d_qkv, work.first, value_col, head_dim), d_v, slice);
    }
}

static void simple_attention(lm_device *device, const lm_attention_args *a) {
    with_compute_type(a->qkv.dtype, [&](auto zero) {
        using T = decltype(zero);
        attention_grid<ROWS, owning::queries> grid(a);
        launch(device, "attention", simple_forward_kernel<T>, {grid.blocks, THREADS, sizeof(slices)},
               attention_job<T>(a), grid, dropout_mask(a->dropout));
    });
}

static void simple_attention_backward(lm_device *device, lm_tensor d_qkv, lm_tensor d_out, const lm_attention_args *a) {
    with_compute_type(a->qkv.dtype, [&](auto zero) {
        using T = decltype(zero);
        attention_job<T> job(a, d_qkv, d_out);
        dropout_mask mask(a->dropout);
        attention_grid<ROWS, owning::queries> by_query(a);
        attention_grid<ROWS, owning::keys> by_key(a);
        launch(device, "attention_backward (queries)", simple_d_query_kernel<T>,
               {by_query.blocks, THREADS, sizeof(slices)}, job, by_query, mask);
        launch(device, "attention_backward (keys)", simple_d_key_kernel<T>, {by_key.blocks, THREADS, sizeof(slices)},
               job, by_key, mask);
    });
}

/* Flash attention and the kernels above save the same values, so the backward pass may take either path. */
static bool suits_tensor_cores(const lm_attention_args *a, lm_tensor d_qkv = {}, lm_tensor d_out = {}) {
    return a->qkv.dtype != LM_F32 && a->head_dim <= WIDEST_FLASH_HEAD && heads_are_aligned(8, a, d_qkv, d_out);
}

static void attention(lm_device *device, const lm_attention_args *a) {
    if (suits_tensor_cores(a))
        lm_cuda_flash_attention(device, a);
    else
        simple_attention(device, a);
}

static void attention_backward(lm_device *device, lm_tensor d_qkv, lm_tensor d_out, const lm_attention_args *a) {
    if (suits_tensor_cores(a, d_qkv, d_out)) return lm_cuda_flash_attention_backward(device, d_qkv, d_out, a);
    simple_attention_backward(device, d_qkv, d_out, a);
    lm_rope_backward(device, d_qkv, a);
}

void lm_cuda_install_attention(lm_device *device) {
    device->attention = attention;
    device->attention_backward = attention_backward;
    device->attention_decode = lm_cuda_attention_decode;
}
