/* These kernels compute SwiGLU, silu(gate) * up, and its backward pass, with a thread for each pack. */
#include "kernels/cuda/packs.cuh"

constexpr int THREADS = 256;

template <class T> static __device__ __forceinline__ float sigmoid(float x) {
    if constexpr (sizeof(T) == sizeof(float))
        return 1 / (1 + expf(-x));
    else
        return __fdividef(1, 1 + exp_for<T>(-x));
}

template <class T>
static __global__ void __launch_bounds__(THREADS) swiglu_kernel(matrix<T> y, matrix<T> gate_up, pack_grid shape) {
    pack_coords at = shape.coords((int64_t)blockIdx.x * THREADS + threadIdx.x);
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
    pack_coords at = shape.coords((int64_t)blockIdx.x * THREADS + threadIdx.x);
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

void lm_cuda_install_swiglu(lm_device *device) {
    device->swiglu = swiglu;
    device->swiglu_backward = swiglu_backward;
}
