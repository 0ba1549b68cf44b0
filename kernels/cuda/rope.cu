/* This kernel applies rotary position embeddings (RoPE) in place. The inverse rotation is the backward pass. */
#include "kernels/cuda/packs.cuh"

constexpr int THREADS = 256;

/* Each thread rotates N pairs, where N divides half a head. */
template <class T, int N>
static __global__ void __launch_bounds__(THREADS)
    rope_kernel(matrix<T> x, matrix<float> cos_sin, const int32_t *positions, int64_t rows, int heads, int half,
                float direction) {
    int in_head = half / N, in_row = heads * in_head;
    int64_t item = (int64_t)blockIdx.x * THREADS + threadIdx.x, row = item / in_row;
    if (row >= rows) return;
    int item_in_row = (int)(item - row * in_row), i = item_in_row % in_head * N;
    T *first = x[row] + (int64_t)(item_in_row / in_head) * 2 * half + i, *second = first + half;
    const float *cosines = cos_sin[positions[row]] + i;
    pack<T, N> a = load<N>(first, N), b = load<N>(second, N), rotated_a, rotated_b;
    pack<float, N> cosine = load<N>(cosines, N), sine = load<N>(cosines + half, N);
#pragma unroll
    for (int k = 0; k < N; k++) {
        rotated_a.set(k, a[k] * cosine[k] - b[k] * direction * sine[k]);
        rotated_b.set(k, b[k] * cosine[k] + a[k] * direction * sine[k]);
    }
    store(first, rotated_a, N);
    store(second, rotated_b, N);
}

static void rope(lm_device *device, lm_tensor x, lm_tensor cos_sin, lm_tensor positions, bool inverse) {
    int half = (int)cos_sin.cols / 2, width = half % PACK == 0 ? PACK : half % 2 == 0 ? 2 : 1;
    with_compute_type(x.dtype, [&](auto zero) {
        using T = decltype(zero);
        auto kernel = width == PACK ? rope_kernel<T, PACK> : width == 2 ? rope_kernel<T, 2> : rope_kernel<T, 1>;
        launch(device, "rope", kernel, {grid_size(lm_ceil_div(x.rows * (x.cols / 2 / width), THREADS)), THREADS},
               matrix_of<T>(x), matrix_of<float>(cos_sin), vector_of<int32_t>(positions), x.rows,
               (int)(x.cols / cos_sin.cols), half, inverse ? -1.0f : 1.0f);
    });
}

void lm_cuda_install_rope(lm_device *device) {
    device->rope = rope;
}
