/* QK-norm. A span, the columns that share an inv_rms, belongs to the threads of one threadIdx.y: part of a warp for a
 * head, and up to a whole block for all the queries. */
#include "kernels/cuda/norm.cuh"

template <class T> constexpr int WIDEST = 16 / sizeof(T); /* One access moves so many elements. */

/* This is row_sum for a span, which may have only part of a warp. */
static __device__ __forceinline__ float span_sum(float value, int buffer) {
    if (blockDim.x > WARP) return row_sum(value, buffer);
    for (int distance = (int)blockDim.x / 2; distance > 0; distance /= 2)
        value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

/* The queries and the keys have blocks of their own in one grid. Each side numbers its spans row by row. */
template <class T> struct side_job {
    matrix<T> x, input; /* x is qk in the forward pass, and its gradient in the backward pass. */
    matrix<float> inv_rms;
    const T *weight;
    pack_grid spans;
    int width, first_block, blocks;
};

template <class T> static side_job<T> side_job_of(const lm_qk_norm_args *norm, lm_tensor x, bool is_key) {
    lm_qk_side side = lm_qk_norm_side(norm, is_key);
    auto from = [](lm_tensor t, int64_t col) { return t.data ? lm_cols(t, col, t.cols - col) : t; };
    return {matrix_of<T>(from(x, side.first_col)),
            matrix_of<T>(from(norm->input, side.first_col)),
            matrix_of<float>(from(norm->inv_rms, side.first_span)),
            vector_of<T>(side.weight),
            pack_grid(lm_cols(x, 0, side.spans), 1),
            (int)side.weight.cols,
            0,
            0};
}

/* A thread takes N of RoPE's pairs at a time, where N divides half a head, and keeps its last ones in registers. */
template <class T, int N>
static __global__ void __launch_bounds__(MOST_THREADS)
    qk_norm_kernel(side_job<T> q, side_job<T> k, matrix<float> cos_sin, const int32_t *positions, int half, float eps) {
    const side_job<T> job = (int)blockIdx.x < k.first_block ? q : k;
    pack_coords span = job.spans.coords((int64_t)((int)blockIdx.x - job.first_block) * blockDim.y + threadIdx.y);
    bool present = span.row < job.spans.rows;
    int64_t row = present ? span.row : 0, offset = span.col * job.width;
    int first = (int)threadIdx.x * N, step = (int)blockDim.x * N, pairs = present ? job.width / 2 : 0;
    T *x = job.x[row] + offset;
    float squares = 0;
    pack<T, N> a = {}, b = {};
#pragma unroll 1
    for (int pair = first; pair < pairs; pair += step) {
        int col = 2 * pair - pair % half;
        a = load<N>(x + col, N), b = load<N>(x + col + half, N);
        if (job.input.data) {
            store(job.input[row] + offset + col, a, N);
            store(job.input[row] + offset + col + half, b, N);
        }
#pragma unroll
        for (int i = 0; i < N; i++)
            squares += a[i] * a[i] + b[i] * b[i];
    }
    float scale = 1 / sqrtf(span_sum(squares, 0) / (float)job.width + eps);
    if (job.inv_rms.data && present && threadIdx.x == 0) job.inv_rms[row][span.col] = scale;
#pragma unroll 1
    for (int pair = first; pair < pairs; pair += step) {
        int in_head = pair % half, col = 2 * pair - in_head;
        if (pairs > step) a = load<N>(x + col, N), b = load<N>(x + col + half, N);
        pack<T, N> a_weight = load<N>(job.weight + col, N), b_weight = load<N>(job.weight + col + half, N);
        const float *angle = cos_sin.data ? cos_sin[positions[row]] + in_head : nullptr;
        pack<float, N> cosine = {}, sine = {};
        if (angle) cosine = load<N>(angle, N), sine = load<N>(angle + half, N);
#pragma unroll
        for (int i = 0; i < N; i++) {
            float normed_a = a[i] * scale * a_weight[i], normed_b = b[i] * scale * b_weight[i];
            a.set(i, angle ? normed_a * cosine[i] - normed_b * sine[i] : normed_a);
            b.set(i, angle ? normed_b * cosine[i] + normed_a * sine[i] : normed_b);
        }
        store(x + col, a, N);
        store(x + col + half, b, N);
    }
}

static void qk_norm(lm_device *device, const lm_qk_norm_args *norm) {
    with_compute_type(norm->qk.dtype, [&](auto zero) {
        using T = decltype(zero);
        int half = (int)norm->head_dim / 2, n = half % WIDEST<T> == 0 ? WIDEST<T> : half % 2 == 0 ? 2 : 1;
        auto kernel = n > 2 ? qk_norm_kernel<T, WIDEST<T>> : n == 2 ? qk_norm_kernel<T, 2> : qk_norm_kernel<T, 1>;
        side_job<T> q = side_job_of<T>(norm, norm->qk, false), k = side_job_of<T>(norm, norm->qk, true);
        dim3 block = norm_block(lm_max(q.width, k.width) / 2 / n);
        int64_t q_blocks = lm_ceil_div(q.spans.count(), block.y), k_blocks = lm_ceil_div(k.spans.count(), block.y);
        k.first_block = (int)q_blocks;
        launch(device, "qk_norm", kernel, {grid_size(q_blocks + k_blocks), block}, q, k,
               matrix_of<float>(norm->cos_sin), norm->cos_sin.data ? vector_of<int32_t>(norm->positions) : nullptr,
               half, norm->eps);
    });
}

/* These are the operands of one pack of a span's backward pass. */
template <class T, int N> struct backward_pack {
    pack<T, N> d, x, weight;

    __device__ __forceinline__ float dot() const {
        float sum = 0;
#pragma unroll
        for (int i = 0; i < N; i++)
            sum += d[i] * weight[i] * x[i];
        return sum;
    }

    /* With n = x * inv_rms and d_n = d * weight:  d_x = inv_rms (d_n - n mean(d_n n)), and d_weight += d n. */
    __device__ __forceinline__ void finish(T *d_x, pack<float, N> &d_weight, float inv_rms, float mean) const {
        pack<T, N> result;
#pragma unroll
        for (int i = 0; i < N; i++) {
            float normed = x[i] * inv_rms;
            result.set(i, inv_rms * (d[i] * weight[i] - normed * mean));
            d_weight.values[i] += d[i] * normed;
        }
        store(d_x, result, N);
    }
};

/* A thread keeps its columns through many spans, and a block leaves its share of the weight's gradient in its row of
 * `partials`. The first tile's share grows in registers, and that of any further tile in `partials` itself. */
template <class T, int N>
static __global__ void __launch_bounds__(MOST_THREADS)
    qk_norm_backward_kernel(side_job<T> q, side_job<T> k, matrix<float> partials) {
    __shared__ float shares[N][LEAST_THREADS];
    const side_job<T> job = (int)blockIdx.x < k.first_block ? q : k;
    int first = (int)threadIdx.x * N, step = (int)blockDim.x * N, buffer = 0;
    float *partial = partials[blockIdx.x];
    pack<float, N> d_weight = {};
#pragma unroll 1
    for (int col = first + step; col < job.width; col += step)
        store(partial + col, d_weight, N);
    for (int64_t top = (int64_t)((int)blockIdx.x - job.first_block) * blockDim.y; top < job.spans.count();
         top += (int64_t)job.blocks * blockDim.y, buffer ^= 1) {
        pack_coords span = job.spans.coords(top + threadIdx.y);
        bool present = span.row < job.spans.rows;
        int64_t row = present ? span.row : 0;
        int width = present ? job.width : 0;
        T *d = job.x[row] + span.col * job.width;
        const T *x = job.input[row] + span.col * job.width;
        auto operands = [&](int col) {
            return backward_pack<T, N>{load<N>(d + col, N), load<N>(x + col, N), load<N>(job.weight + col, N)};
        };
        float inv_rms = job.inv_rms[row][span.col], dot = 0;
#pragma unroll 1
        for (int col = first + step; col < width; col += step)
            dot += operands(col).dot();
        backward_pack<T, N> own = first < width ? operands(first) : backward_pack<T, N>{};
        float mean = span_sum(dot + own.dot(), buffer) * inv_rms / (float)job.width;
        if (first < width) own.finish(d + first, d_weight, inv_rms, mean);
#pragma unroll 1
        for (int col = first + step; col < width; col += step) {
            pack<float, N> sum = load<N>(partial + col, N);
            operands(col).finish(d + col, sum, inv_rms, mean);
            store(partial + col, sum, N);
        }
    }
    if (blockDim.y > 1) {
#pragma unroll
        for (int i = 0; i < N; i++)
            shares[i][threadIdx.y * blockDim.x + threadIdx.x] = d_weight[i];
        __syncthreads();
        if (threadIdx.y > 0) return;
        for (unsigned y = 1; y < blockDim.y; y++)
#pragma unroll
            for (int i = 0; i < N; i++)
                d_weight.values[i] += shares[i][y * blockDim.x + threadIdx.x];
    }
    if (first < job.width) store(partial + first, d_weight, N);
}

static void qk_norm_backward(lm_device *device, lm_tensor d_qk, lm_tensor d_q_weight, lm_tensor d_k_weight,
                             bool accumulates, const lm_qk_norm_args *norm) {
    const lm_cuda *cuda = lm_cuda_of(device);
    with_compute_type(d_qk.dtype, [&](auto zero) {
        using T = decltype(zero);
        side_job<T> q = side_job_of<T>(norm, d_qk, false), k = side_job_of<T>(norm, d_qk, true);
        int widest = (int)lm_max(q.width, k.width), n = norm->head_dim % WIDEST<T> == 0 ? WIDEST<T> : 2;
        dim3 block = norm_block(widest / n);
        matrix<float> partials = {static_cast<float *>(cuda->scratch), lm_aligned(widest)};
        /* At up to 64 registers a thread, MOST_THREADS fill a multiprocessor. The sides share one wave of blocks. */
        int64_t resident = (int64_t)cuda->multiprocessors * (MOST_THREADS / (block.x * block.y));
        int64_t fitting = LM_CUDA_SCRATCH_BYTES / (partials.stride * (int64_t)sizeof(float));
        int64_t blocks = lm_max(2, lm_min(resident, fitting));
        int64_t k_share = lm_max(1, blocks * k.spans.cols / (q.spans.cols + k.spans.cols));
        assert(fitting >= 2);
        k.first_block = q.blocks = (int)lm_min(blocks - k_share, lm_ceil_div(q.spans.count(), block.y));
        k.blocks = (int)lm_min(k_share, lm_ceil_div(k.spans.count(), block.y));
        launch(device, "qk_norm_backward",
               n > 2 ? qk_norm_backward_kernel<T, WIDEST<T>> : qk_norm_backward_kernel<T, 2>,
               {grid_size(q.blocks + k.blocks), block}, q, k, partials);
        matrix<float> k_partials = {partials.data + q.blocks * partials.stride, partials.stride};
        sum_weight_gradients(device, "qk_norm_backward", accumulates,
                             {vector_of<float>(d_q_weight), partials, q.blocks, q.width},
                             {vector_of<float>(d_k_weight), k_partials, k.blocks, k.width});
    });
}

void lm_cuda_install_qk_norm(lm_device *device) {
    device->qk_norm = qk_norm;
    device->qk_norm_backward = qk_norm_backward;
}
