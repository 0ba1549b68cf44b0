/* A formula in one launch. Every thread interprets the same instructions, which are a kernel argument, on eight
 * elements of its own. Its registers are in shared memory, where they can be indexed and where all loads can land
 * together. */
#include "kernels/cuda/packs.cuh"

constexpr int THREADS = 128;
constexpr int FLOATS = 4; /* in 16 bytes */
constexpr int PACKS = 2;  /* of one thread */

using floats = pack<float, FLOATS>;

/* A warp's packs lie side by side, so that no two lanes meet in a bank. */
static __device__ __forceinline__ float4 *slot(int index, int p) {
    return static_cast<float4 *>(dynamic_shared()) + ((index * PACKS + p) * THREADS + threadIdx.x);
}

static __device__ __forceinline__ floats read(int index, int p) {
    float4 x = *slot(index, p);
    return {{x.x, x.y, x.z, x.w}};
}

template <class T> static __device__ __forceinline__ void write(int index, int p, const pack<T, FLOATS> &x) {
    *slot(index, p) = {x[0], x[1], x[2], x[3]};
}

template <class T> static __device__ __forceinline__ T *address(const lm_tensor &t, pack_place at) {
    return matrix<T>{static_cast<T *>(t.data), t.stride}[t.rows == 1 ? 0 : at.row] + (t.cols == 1 ? 0 : at.col);
}

template <class Body> static __device__ __forceinline__ void with_type(lm_dtype dtype, Body body) {
    if (dtype == LM_F32)
        body(float());
    else if (dtype == LM_BF16)
        body(__nv_bfloat16());
    else
        body(__half());
}

template <class T> static __device__ __forceinline__ bool is_copied(const lm_tensor &t, pack_place at) {
    return t.cols != 1 && is_whole<T, FLOATS>(address<T>(t, at), at.left);
}

template <class T>
static __device__ __forceinline__ void start_load(int index, int p, const lm_tensor &t, pack_place at) {
    if (is_copied<T>(t, at)) copy_async<FLOATS * sizeof(T)>(slot(index, p), address<T>(t, at), true);
}

/* Widens what was copied, and fetches what could not be. */
template <class T>
static __device__ __forceinline__ void finish_load(int index, int p, const lm_tensor &t, pack_place at) {
    const T *from = address<T>(t, at);
    if (t.cols == 1 && at.left > 0)
        write(index, p, pack<T, FLOATS>{{*from, *from, *from, *from}});
    else if (!is_copied<T>(t, at))
        write(index, p, load<FLOATS>(from, at.left));
    else if (sizeof(T) != sizeof(float))
        write(index, p, load<FLOATS>(reinterpret_cast<const T *>(slot(index, p)), FLOATS));
}

struct own_values {
    floats packs[PACKS];

    /* x = value(x, y) for each element. */
    template <class Value> __device__ __forceinline__ void apply(const own_values &other, Value value) {
#pragma unroll
        for (int p = 0; p < PACKS; p++)
#pragma unroll
            for (int k = 0; k < FLOATS; k++)
                packs[p].set(k, value(packs[p][k], other.packs[p][k]));
    }
};

static __device__ __forceinline__ own_values input(const lm_formula &f, int index) {
    if (index < LM_FORMULA_REGISTERS) return {{read(index, 0), read(index, 1)}};
    float x = f.constants[index - LM_FORMULA_REGISTERS];
    return {{{{x, x, x, x}}, {{x, x, x, x}}}};
}

static __device__ __forceinline__ own_values result_of(const lm_formula &f, const lm_instruction &i) {
    own_values a = input(f, i.inputs[0]);
    if (i.operation < LM_OP_ADD) {
        switch (i.operation) {
        case LM_OP_SQRT: a.apply(a, [](float x, float) { return sqrtf(x); }); break;
        case LM_OP_ABS: a.apply(a, [](float x, float) { return fabsf(x); }); break;
        case LM_OP_SIGN: a.apply(a, [](float x, float) { return (float)(x > 0) - (float)(x < 0); }); break;
        default: a.apply(a, [](float x, float) { return tanhf(x); });
        }
        return a;
    }
    own_values b = input(f, i.inputs[1]);
    switch (i.operation) {
    case LM_OP_ADD: a.apply(b, [](float x, float y) { return x + y; }); break;
    case LM_OP_SUBTRACT: a.apply(b, [](float x, float y) { return x - y; }); break;
    case LM_OP_MULTIPLY: a.apply(b, [](float x, float y) { return x * y; }); break;
    case LM_OP_DIVIDE: a.apply(b, [](float x, float y) { return x / y; }); break;
    case LM_OP_MIN: a.apply(b, [](float x, float y) { return fminf(x, y); }); break;
    case LM_OP_MAX: a.apply(b, [](float x, float y) { return fmaxf(x, y); }); break;
    case LM_OP_LESS: a.apply(b, [](float x, float y) { return (float)(x < y); }); break;
    case LM_OP_LESS_OR_EQUAL: a.apply(b, [](float x, float y) { return (float)(x <= y); }); break;
    case LM_OP_EQUAL: a.apply(b, [](float x, float y) { return (float)(x == y); }); break;
    default: own_values c = input(f, i.inputs[2]);
#pragma unroll
        for (int p = 0; p < PACKS; p++)
#pragma unroll
            for (int k = 0; k < FLOATS; k++)
                a.packs[p].set(k, a.packs[p][k] != 0 ? b.packs[p][k] : c.packs[p][k]);
    }
    return a;
}

static __global__ void __launch_bounds__(THREADS) formula_kernel(const lm_formula f, pack_grid shape) {
    int64_t first = (int64_t)blockIdx.x * PACKS * THREADS + threadIdx.x;
    if (first >= shape.count()) return;
    const pack_place places[PACKS] = {shape.place(first),
                                      first + THREADS < shape.count() ? shape.place(first + THREADS) : pack_place{}};
    /* Calls body(T(), p, tensor) for each pack. */
    auto for_packs_of = [&](const lm_tensor &t, auto body) {
        with_type(t.dtype, [&](auto zero) {
#pragma unroll
            for (int p = 0; p < PACKS; p++)
                body(zero, p, t);
        });
    };
    int next = 0;
    for (; f.instructions[next].operation == LM_OP_LOAD; next++)
        for_packs_of(f.tensors[f.instructions[next].tensor], [&](auto zero, int p, const lm_tensor &t) {
            start_load<decltype(zero)>(f.instructions[next].result, p, t, places[p]);
        });
    commit_copies();
    wait_for_copies<0>();
    for (int i = 0; i < next; i++)
        for_packs_of(f.tensors[f.instructions[i].tensor], [&](auto zero, int p, const lm_tensor &t) {
            finish_load<decltype(zero)>(f.instructions[i].result, p, t, places[p]);
        });
    for (; f.instructions[next].operation != LM_OP_STORE; next++) {
        own_values result = result_of(f, f.instructions[next]);
#pragma unroll
        for (int p = 0; p < PACKS; p++)
            write(f.instructions[next].result, p, result.packs[p]);
    }
    for (; next < f.instruction_count; next++) {
        own_values result = input(f, f.instructions[next].inputs[0]);
        for_packs_of(f.tensors[f.instructions[next].tensor], [&](auto zero, int p, const lm_tensor &t) {
            using T = decltype(zero);
            store(address<T>(t, places[p]), converted<T>(result.packs[p]), places[p].left);
        });
    }
}

static void compute(lm_device *device, const lm_formula *f) {
    pack_grid shape({nullptr, LM_F32, f->rows, f->cols, f->cols}, FLOATS);
    int shared_bytes = f->register_count * PACKS * THREADS * (int)sizeof(floats);
    launch(device, "compute", formula_kernel,
           {grid_size(lm_ceil_div(shape.count(), (int64_t)PACKS * THREADS)), THREADS, shared_bytes}, *f, shape);
}

void lm_cuda_install_formula(lm_device *device) {
    device->compute = compute;
}
