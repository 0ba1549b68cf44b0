/* Operations over whole tensors of any shape, one long row included: filling, rounding, and listed places. */
#include "kernels/cuda/packs.cuh"
#include "kernels/random.h"

constexpr int THREADS = 256;

template <class T>
static __global__ void __launch_bounds__(THREADS) fill_kernel(matrix<T> x, pack_grid shape, float value) {
    pack_place at = shape.place((int64_t)blockIdx.x * THREADS + threadIdx.x);
    if (at.row >= shape.rows) return;
    pack<T> values;
#pragma unroll
    for (int k = 0; k < PACK; k++)
        values.set(k, value);
    store(x[at.row] + at.col, values, at.left);
}

static void fill(lm_device *device, lm_tensor x, double value) {
    size_t width = x.cols * lm_dtype_bytes(x.dtype), pitch = x.stride * lm_dtype_bytes(x.dtype);
    cudaStream_t stream = lm_cuda_of(device)->stream;
    if (device->failure || x.rows * x.cols == 0) return;
    if (value == 0) {
        lm_cuda_check(device,
                      x.rows == 1 || pitch == width ? cudaMemsetAsync(x.data, 0, x.rows * width, stream)
                                                    : cudaMemset2DAsync(x.data, pitch, 0, width, x.rows, stream),
                      "fill");
        return;
    }
    with_compute_type(x.dtype, [&](auto zero) {
        using T = decltype(zero);
        pack_grid shape(x);
        launch(device, "fill", fill_kernel<T>, shape.one_a_thread(THREADS), matrix_of<T>(x), shape, (float)value);
    });
}

/* sincospif needs no reduction of large angles, which would put an array on the stack. It takes the angle as it was
 * rounded in radians, so that the draw is the CPU's. */
template <class T>
static __global__ void __launch_bounds__(THREADS)
    fill_normal_kernel(matrix<T> x, pack_grid shape, uint64_t key, float std) {
    int64_t draw = (int64_t)blockIdx.x * THREADS + threadIdx.x;
    pack_place at = shape.place(draw);
    if (at.row >= shape.rows) return;
    lm_polar pair = lm_normal_polar(key, draw / 2);
    float sine, cosine;
    sincospif((float)(pair.angle * M_1_PI), &sine, &cosine);
    x[at.row][at.col] = (T)(std * (pair.radius * (draw % 2 == 0 ? cosine : sine)));
}

static void fill_normal(lm_device *device, lm_tensor x, uint64_t key, float std) {
    with_compute_type(x.dtype, [&](auto zero) {
        using T = decltype(zero);
        pack_grid shape(x, 1);
        launch(device, "fill_normal", fill_normal_kernel<T>, shape.one_a_thread(THREADS), matrix_of<T>(x), shape, key,
               std);
    });
}

template <class T>
static __global__ void __launch_bounds__(THREADS)
    fill_uniform_kernel(matrix<T> x, pack_grid shape, uint64_t key, double low, double range) {
    pack_place at = shape.place((int64_t)blockIdx.x * THREADS + threadIdx.x);
    if (at.row >= shape.rows) return;
    pack<T> values;
#pragma unroll
    for (int k = 0; k < PACK; k++)
        values.set(k, (float)(low + range * lm_uniform(key, at.row * shape.cols + at.col + k)));
    store(x[at.row] + at.col, values, at.left);
}

static void fill_uniform(lm_device *device, lm_tensor x, uint64_t key, float low, float high) {
    with_compute_type(x.dtype, [&](auto zero) {
        using T = decltype(zero);
        pack_grid shape(x);
        launch(device, "fill_uniform", fill_uniform_kernel<T>, shape.one_a_thread(THREADS), matrix_of<T>(x), shape, key,
               (double)low, (double)high - low);
    });
}

static __global__ void __launch_bounds__(THREADS)
    round_at_random_kernel(matrix<__nv_bfloat16> y, matrix<float> x, pack_grid shape, uint64_t key, int64_t first) {
    pack_place at = shape.place((int64_t)blockIdx.x * THREADS + threadIdx.x);
    if (at.row >= shape.rows) return;
    pack<float> values = load(x[at.row] + at.col, at.left);
    pack<uint16_t> rounded;
#pragma unroll
    for (int k = 0; k < PACK; k++) {
        int64_t draw = first + at.row * shape.cols + at.col + k;
        rounded.values[k] =
            (uint16_t)lm_round_at_random(__float_as_uint(values[k]), lm_rounding_key(key, draw), (uint32_t)draw);
    }
    store(reinterpret_cast<uint16_t *>(y[at.row] + at.col), rounded, at.left);
}

static void round_at_random(lm_device *device, lm_tensor y, lm_tensor x, uint64_t key, int64_t first) {
    pack_grid shape(x);
    launch(device, "round_at_random", round_at_random_kernel, shape.one_a_thread(THREADS), matrix_of<__nv_bfloat16>(y),
           matrix_of<float>(x), shape, key, first);
}

struct listed_places {
    matrix<float> dense;
    pack_grid shape;
    const int32_t *places;
    int64_t count;

    listed_places(lm_tensor x, lm_tensor at)
        : dense(matrix_of<float>(x)), shape(x, 1), places(vector_of<int32_t>(at)), count(at.cols) {}

    /* Null for place -1. */
    __device__ __forceinline__ float *operator[](int64_t i) const {
        if (places[i] < 0) return nullptr;
        pack_place at = shape.place(places[i]);
        return dense[at.row] + at.col;
    }
};

static __global__ void __launch_bounds__(THREADS) gather_kernel(float *values, listed_places listed, float beta) {
    int64_t i = (int64_t)blockIdx.x * THREADS + threadIdx.x;
    if (i >= listed.count) return;
    const float *found = listed[i];
    values[i] = fmaf(beta, beta == 0 ? 0 : values[i], found ? *found : 0);
}

static __global__ void __launch_bounds__(THREADS)
    scatter_kernel(listed_places listed, const float *values, float alpha) {
    int64_t i = (int64_t)blockIdx.x * THREADS + threadIdx.x;
    if (i >= listed.count) return;
    if (float *found = listed[i]) *found = fmaf(alpha, values[i], *found);
}

static void gather(lm_device *device, lm_tensor values, lm_tensor dense, lm_tensor at, float beta) {
    launch(device, "gather", gather_kernel, pack_grid(at, 1).one_a_thread(THREADS), vector_of<float>(values),
           listed_places(dense, at), beta);
}

static void scatter_add(lm_device *device, lm_tensor dense, lm_tensor values, lm_tensor at, float alpha) {
    launch(device, "scatter_add", scatter_kernel, pack_grid(at, 1).one_a_thread(THREADS), listed_places(dense, at),
           vector_of<float>(values), alpha);
}

void lm_cuda_install_elementwise(lm_device *device) {
    device->fill = fill;
    device->fill_normal = fill_normal;
    device->fill_uniform = fill_uniform;
    device->round_at_random = round_at_random;
    device->gather = gather;
    device->scatter_add = scatter_add;
}
