/* These kernels fuse the residual addition with RMSNorm. A row belongs to the threads of one threadIdx.y, with one pack
 * each up to a width of 8,192, so what a thread reads again after the row's sum is still in the cache. */
#include "kernels/cuda/norm.cuh"

static dim3 block_for(int64_t cols) {
    return norm_block(lm_max(WARP, lm_ceil_div(cols, PACK)));
}

template <class T>
static __global__ void __launch_bounds__(MOST_THREADS)
    rmsnorm_kernel(matrix<T> y, float *inv_rms, matrix<T> s, matrix<T> x, matrix<T> branch, const T *weight,
                   int64_t rows, int cols, float eps) {
    int64_t row = (int64_t)blockIdx.x * blockDim.y + threadIdx.y;
    int first = (int)threadIdx.x * PACK, step = (int)blockDim.x * PACK, end = row < rows ? cols : 0;
    float squares = 0;
    pack<T> values = {};
    for (int col = first; col < end; col += step) {
        values = load(x[row] + col, cols - col);
        if (branch.data) {
            pack<T> added = load(branch[row] + col, cols - col);
#pragma unroll
            for (int k = 0; k < PACK; k++)
                values.set(k, values[k] + added[k]);
            store(s[row] + col, values, cols - col);
        }
#pragma unroll
        for (int k = 0; k < PACK; k++)
            squares += values[k] * values[k];
    }
    float scale = 1 / sqrtf(row_sum(squares, 0) / (float)cols + eps);
    if (threadIdx.x == 0 && row < rows) inv_rms[row] = scale;
    for (int col = first; col < end; col += step) {
        if (cols > step) values = load(s[row] + col, cols - col);
        pack<T> weights = load(weight + col, cols - col);
#pragma unroll
        for (int k = 0; k < PACK; k++)
            values.set(k, values[k] * scale * weights[k]);
        store(y[row] + col, values, cols - col);
    }
}

static void rmsnorm(lm_device *device, const lm_rmsnorm_args *norm) {
    with_compute_type(norm->x.dtype, [&](auto zero) {
        using T = decltype(zero);
        dim3 block = block_for(norm->x.cols);
        launch(device, "rmsnorm", rmsnorm_kernel<T>, {grid_size(lm_ceil_div(norm->x.rows, block.y)), block},
               matrix_of<T>(norm->y), vector_of<float>(norm->inv_rms),
               matrix_of<T>(norm->branch.data ? norm->sum : norm->x), matrix_of<T>(norm->x), matrix_of<T>(norm->branch),
               vector_of<T>(norm->weight), norm->x.rows, (int)norm->x.cols, norm->eps);
    });
}

template <class T> static __device__ __forceinline__ float dot(const pack<T> &a, const pack<T> &b, const pack<T> &c) {
    float sum = 0;
#pragma unroll
    for (int k = 0; k < PACK; k++)
        sum += a[k] * b[k] * c[k];
    return sum;
}

/* With n = s * inv_rms and d_n = d_y * weight, the gradient is d_s = inv_rms (d_n - n mean(d_n n)).
 * A thread keeps its columns through many rows, and leaves their partial sum of d_weight in its row of `partials`.
 * Where a row is wider than a block, blockIdx.y picks the columns, and the others are read for the mean alone. */
template <class T>
static __global__ void __launch_bounds__(MOST_THREADS)
    rmsnorm_backward_kernel(matrix<T> d_s, matrix<float> partials, matrix<T> d_y, matrix<T> s, const float *inv_rms,
                            const T *weight, int64_t rows, int cols, bool adds) {
    int step = (int)blockDim.x * PACK, first = (int)threadIdx.x * PACK, own = (int)blockIdx.y * step + first,
        buffer = 0;
    int own_left = cols - own, col = own_left > 0 ? own : 0;
    pack<T> weights = load(weight + col, own_left);
    pack<float> d_weight = {};
    for (int64_t top = (int64_t)blockIdx.x * blockDim.y; top < rows;
         top += (int64_t)gridDim.x * blockDim.y, buffer ^= 1) {
        bool present = top + threadIdx.y < rows;
        int64_t row = present ? top + threadIdx.y : top;
        int left = present ? own_left : 0;
        float scale = inv_rms[row], other_dots = 0;
        for (int other = first; other < cols && cols > step; other += step)
            if (other != own)
                other_dots += dot(load(d_y[row] + other, cols - other), load(s[row] + other, cols - other),
                                  load(weight + other, cols - other));
        pack<T> d = load(d_y[row] + col, left), x = load(s[row] + col, left),
                sum = load(d_s[row] + col, adds ? left : 0);
        float mean = row_sum(other_dots + dot(d, x, weights), buffer) * scale / (float)cols;
        if (left <= 0) continue;
#pragma unroll
        for (int k = 0; k < PACK; k++) {
            float normed = x[k] * scale;
            sum.set(k, sum[k] + scale * (d[k] * weights[k] - normed * mean));
            d_weight.values[k] += d[k] * normed;
        }
        store(d_s[row] + col, sum, left);
    }
    store(partials[(int64_t)blockIdx.x * blockDim.y + threadIdx.y] + col, d_weight, own_left);
}

static void rmsnorm_backward(lm_device *device, const lm_rmsnorm_backward_args *norm) {
    const lm_cuda *cuda = lm_cuda_of(device);
    lm_tensor s = norm->s;
    dim3 block = block_for(s.cols);
    matrix<float> partials = {static_cast<float *>(cuda->scratch), lm_aligned(s.cols)};
    int64_t tiles = lm_ceil_div(s.cols, (int64_t)block.x * PACK);
    /* At up to 64 registers a thread, MOST_THREADS fill a multiprocessor. */
    int64_t resident = lm_ceil_div((int64_t)cuda->multiprocessors * (MOST_THREADS / (block.x * block.y)), tiles);
    int64_t fitting = LM_CUDA_SCRATCH_BYTES / (partials.stride * block.y * (int64_t)sizeof(float));
    int64_t blocks = lm_min(lm_ceil_div(s.rows, block.y), lm_min(resident, fitting));
    assert(fitting > 0);
    with_compute_type(s.dtype, [&](auto zero) {
        using T = decltype(zero);
        launch(device, "rmsnorm_backward", rmsnorm_backward_kernel<T>,
               {dim3(grid_size(blocks), (unsigned)tiles), block}, matrix_of<T>(norm->d_s), partials,
               matrix_of<T>(norm->d_y), matrix_of<T>(s), vector_of<float>(norm->inv_rms), vector_of<T>(norm->weight),
               s.rows, (int)s.cols, norm->adds_to_d_s);
    });
    sum_weight_gradients(device, "rmsnorm_backward", norm->adds_to_d_weight,
                         {vector_of<float>(norm->d_weight), partials, (int)(blocks * block.y), (int)s.cols});
}

void lm_cuda_install_rmsnorm(lm_device *device) {
    device->rmsnorm = rmsnorm;
    device->rmsnorm_backward = rmsnorm_backward;
}
