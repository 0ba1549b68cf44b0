/* Dropout, RoPE and SwiGLU: one pack a thread. */
#include "kernels/cuda/dropout.cuh"
#include "kernels/cuda/packs.cuh"

constexpr int THREADS = 256;

template <class T> struct dropout_jobs {
    struct {
        matrix<T> y, x;
        dropout_mask mask;
        bool add;
    } list[LM_MOST_DROPOUT_JOBS];
    int count;
};

/* A thread takes the same pack of every job, so it sees what the earlier jobs have written there. */
template <class T>
static __global__ void __launch_bounds__(THREADS) dropout_kernel(dropout_jobs<T> jobs, pack_grid shape) {
    pack_place at = shape.place((int64_t)blockIdx.x * THREADS + threadIdx.x);
    if (at.row >= shape.rows) return;
#pragma unroll
    for (int i = 0; i < LM_MOST_DROPOUT_JOBS; i++) {
        if (i >= jobs.count) return;
        const auto &[y, x, mask, add] = jobs.list[i];
        T *to = y[at.row] + at.col;
        pack<T> values = load(x[at.row] + at.col, at.left), result = add ? load(to, at.left) : pack<T>{};
        uint64_t row_key = mask.places ? mask.key_at(mask.places[at.row]) : 0;
#pragma unroll
        for (int k = 0; k < PACK; k++)
            result.set(k, fmaf(values[k], mask.factor(row_key, (uint32_t)at.col + k), result[k]));
        store(to, result, at.left);
    }
}

static void multi_dropout(lm_device *device, const lm_dropout_job *given, int64_t count) {
    assert(count > 0 && count <= LM_MOST_DROPOUT_JOBS);
    with_compute_type(given->y.dtype, [&](auto zero) {
        using T = decltype(zero);
        pack_grid shape(given->y);
        dropout_jobs<T> jobs = {{}, (int)count};
        for (int64_t i = 0; i < count; i++)
            jobs.list[i] = {matrix_of<T>(given[i].y), matrix_of<T>(given[i].x), dropout_mask(given[i].dropout),
                            given[i].add};
        launch(device, "dropout", dropout_kernel<T>, shape.one_a_thread(THREADS), jobs, shape);
    });
}

static void dropout(lm_device *device, lm_tensor y, lm_tensor x, const lm_dropout *d, bool add) {
    lm_dropout_job job = {y, x, *d, add};
    multi_dropout(device, &job, 1);
}

/* N pairs a thread, where N divides half a head. */
template <class T, int N>
static __global__ void __launch_bounds__(THREADS)
    rope_kernel(matrix<T> x, matrix<float> cos_sin, const int32_t *positions, int64_t rows, int heads, int half,
                float direction) {
    int in_head = half / N, in_row = heads * in_head;
    int64_t item = (int64_t)blockIdx.x * THREADS + threadIdx.x, row = item / in_row;
    if (row >= rows) return;
    int place = (int)(item - row * in_row), i = place % in_head * N;
    T *first = x[row] + (int64_t)(place / in_head) * 2 * half + i, *second = first + half;
    const float *turn = cos_sin[positions[row]] + i;
    pack<T, N> a = load<N>(first, N), b = load<N>(second, N), turned_a, turned_b;
    pack<float, N> cosine = load<N>(turn, N), sine = load<N>(turn + half, N);
#pragma unroll
    for (int k = 0; k < N; k++) {
        turned_a.set(k, a[k] * cosine[k] - b[k] * direction * sine[k]);
        turned_b.set(k, b[k] * cosine[k] + a[k] * direction * sine[k]);
    }
    store(first, turned_a, N);
    store(second, turned_b, N);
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

template <class T> static __device__ __forceinline__ float sigmoid(float x) {
    if constexpr (sizeof(T) == sizeof(float))
        return 1 / (1 + expf(-x));
    else
        return __fdividef(1, 1 + exp_for<T>(-x));
}

template <class T>
static __global__ void __launch_bounds__(THREADS) swiglu_kernel(matrix<T> y, matrix<T> gate_up, pack_grid shape) {
    pack_place at = shape.place((int64_t)blockIdx.x * THREADS + threadIdx.x);
    if (at.row >= shape.rows) return;
    const T *from = gate_up[at.row] + at.col;
    pack<T> gate = load(from, at.left), up = load(from + shape.cols, at.left), result;
#pragma unroll
    for (int k = 0; k < PACK; k++)
        result.set(k, gate[k] * sigmoid<T>(gate[k]) * up[k]);
    store(y[at.row] + at.col, result, at.left);
}

template <class T>
static __global__ void __launch_bounds__(THREADS)
    swiglu_backward_kernel(matrix<T> d_gate_up, matrix<T> d_y, matrix<T> gate_up, pack_grid shape) {
    pack_place at = shape.place((int64_t)blockIdx.x * THREADS + threadIdx.x);
    if (at.row >= shape.rows) return;
    const T *from = gate_up[at.row] + at.col;
    pack<T> gate = load(from, at.left), up = load(from + shape.cols, at.left), d = load(d_y[at.row] + at.col, at.left);
    pack<T> d_gate, d_up;
#pragma unroll
    for (int k = 0; k < PACK; k++) {
        float open = sigmoid<T>(gate[k]);
        d_gate.set(k, d[k] * up[k] * open * (1 + gate[k] * (1 - open)));
        d_up.set(k, d[k] * gate[k] * open);
    }
    store(d_gate_up[at.row] + at.col, d_gate, at.left);
    store(d_gate_up[at.row] + shape.cols + at.col, d_up, at.left);
}

static void swiglu(lm_device *device, lm_tensor y, lm_tensor gate_up) {
    with_compute_type(y.dtype, [&](auto zero) {
        using T = decltype(zero);
        pack_grid shape(y);
        launch(device, "swiglu", swiglu_kernel<T>, shape.one_a_thread(THREADS), matrix_of<T>(y), matrix_of<T>(gate_up),
               shape);
    });
}

static void swiglu_backward(lm_device *device, lm_tensor d_gate_up, lm_tensor d_y, lm_tensor gate_up) {
    with_compute_type(d_y.dtype, [&](auto zero) {
        using T = decltype(zero);
        pack_grid shape(d_y);
        launch(device, "swiglu_backward", swiglu_backward_kernel<T>, shape.one_a_thread(THREADS),
               matrix_of<T>(d_gate_up), matrix_of<T>(d_y), matrix_of<T>(gate_up), shape);
    });
}

void lm_cuda_install_layers(lm_device *device) {
    device->dropout = dropout;
    device->multi_dropout = multi_dropout;
    device->rope = rope;
    device->swiglu = swiglu;
    device->swiglu_backward = swiglu_backward;
}
