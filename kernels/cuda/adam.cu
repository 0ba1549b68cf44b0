/* Fused Adam steps many tensors in one launch. It also scales the gradient, and writes the 16-bit copy of the
 * weight. */
#include <float.h>

#include "kernels/codebook.h"
#include "kernels/cuda/jobs.cuh"

constexpr int THREADS = 256;
constexpr int FLOATS = 4;                /* This many make 16 bytes. */
constexpr int BLOCK_PACKS = 8 * THREADS; /* This is enough work to hide the look-up of the job. */

/* A weight or a moment is either fp32, or bf16 with stochastic rounding. */
struct stepped_tensor {
    void *data;
    int64_t stride;
    lm_rounding rounding;

    template <class T> __device__ __forceinline__ T *address(pack_coords at) const {
        return static_cast<T *>(data) + at.row * stride + at.col;
    }

    template <int N> __device__ __forceinline__ pack<float, N> read(pack_coords at) const {
        return load_widened<N>(data, rounding.stochastic, at.row * stride + at.col, at.left);
    }

    template <int N>
    __device__ __forceinline__ void write(const pack<float, N> &x, pack_coords at, int64_t cols) const {
        if (rounding.stochastic)
            store(address<uint16_t>(at), stochastic_round(x, rounding, at.row * cols + at.col), at.left);
        else
            store(address<float>(at), x, at.left);
    }
};

static stepped_tensor stepped(lm_tensor t, lm_rounding rounding) {
    assert(t.dtype == (rounding.stochastic ? LM_BF16 : LM_F32));
    return {t.data, t.stride, rounding};
}

/* This is all of a job but its moments. */
struct adam_step {
    pack_grid shape;
    stepped_tensor weight;
    const void *gradient;
    int64_t gradient_stride;
    matrix<uint16_t> rounded;
    bool rounds_to_bf16, gradient_is_bf16;
    float gradient_scale, rest1, beta2, rest2, decay, step_size, root_scale, eps; /* rest = 1 - beta */

    template <int N> __device__ __forceinline__ pack<float, N> read_weights(pack_coords at) const {
        return decay == 0 ? pack<float, N>{} : weight.read<N>(at);
    }

    template <int N> __device__ __forceinline__ pack<float, N> read_gradients(pack_coords at) const {
        return load_widened<N>(gradient, gradient_is_bf16, at.row * gradient_stride + at.col, at.left);
    }

    /* This updates the moments, and stores the new weights. */
    template <int N>
    __device__ __forceinline__ void take(pack<float, N> &ms, pack<float, N> &vs, pack<float, N> weights,
                                         const pack<float, N> &gradients, pack_coords at) const {
#pragma unroll
        for (int k = 0; k < N; k++) {
            float g = gradient_scale * gradients[k];
            ms.set(k, ms[k] + rest1 * (g - ms[k]));
            vs.set(k, beta2 * vs[k] + rest2 * g * g);
            weights.set(k, decay * weights[k] - step_size * (ms[k] / (root_scale * sqrtf(vs[k]) + eps)));
        }
        weight.write(weights, at, shape.cols);
        if (!rounded.data) return;
        if (rounds_to_bf16)
            store(reinterpret_cast<__nv_bfloat16 *>(rounded[at.row] + at.col), converted<__nv_bfloat16>(weights),
                  at.left);
        else
            store(reinterpret_cast<__half *>(rounded[at.row] + at.col), converted<__half>(weights), at.left);
    }
};

static adam_step step_of(const lm_adam_job &job, int pack_width) {
    assert(!job.rounded.data || job.rounded.dtype == LM_BF16 || job.rounded.dtype == LM_F16);
    assert(job.gradient.dtype == LM_F32 || job.gradient.dtype == LM_BF16);
    return {pack_grid(job.weight, pack_width),
            stepped(job.weight, job.weight_rounding),
            job.gradient.data,
            job.gradient.stride,
            {static_cast<uint16_t *>(job.rounded.data), job.rounded.stride},
            job.rounded.dtype == LM_BF16,
            job.gradient.dtype == LM_BF16,
            (float)job.gradient_scale,
            (float)(1 - job.beta1),
            (float)job.beta2,
            (float)(1 - job.beta2),
            (float)job.decay,
            (float)job.step_size,
            (float)job.root_scale,
            (float)job.eps};
}

struct adam_job {
    int64_t first_block;
    adam_step step;
    stepped_tensor m, v;
};

static __global__ void __launch_bounds__(THREADS) adam_kernel(const __grid_constant__ job_table<adam_job> table) {
    __shared__ adam_job job;
    copy_to_shared(&job, table.job_of(blockIdx.x));
    const adam_step &step = job.step;
    int64_t first = (blockIdx.x - job.first_block) * BLOCK_PACKS, end = min(first + BLOCK_PACKS, step.shape.count());
    for (int64_t index = first + threadIdx.x; index < end; index += THREADS) {
        pack_coords at = step.shape.coords(index);
        pack<float, FLOATS> m = job.m.read<FLOATS>(at), v = job.v.read<FLOATS>(at);
        step.take(m, v, step.read_weights<FLOATS>(at), step.read_gradients<FLOATS>(at), at);
        job.m.write(m, at, step.shape.cols);
        job.v.write(v, at, step.shape.cols);
    }
}

static void adam(lm_device *device, const lm_adam_job *jobs, int64_t count) {
    auto add = [&](job_list<adam_job> &list, int64_t i) {
        adam_step step = step_of(jobs[i], FLOATS);
        adam_job &job = list.add(lm_ceil_div(step.shape.count(), BLOCK_PACKS));
        job = {job.first_block, step, stepped(jobs[i].m, jobs[i].m_rounding), stepped(jobs[i].v, jobs[i].v_rounding)};
    };
    launch_jobs<adam_job>(device, count, add, [&](const job_table<adam_job> &table) {
        launch(device, "adam", adam_kernel, {grid_size(table.blocks), THREADS}, table);
    });
}

constexpr int OWN_ELEMENTS = LM_LARGEST_CODE_BLOCK / THREADS, RESIDENT_BLOCKS = 2;

/* The blocks of this job are quantization blocks. */
struct adam_8bit_job {
    int64_t first_block;
    adam_step step;
    matrix<uint8_t> m, v;
    float *m_scales, *v_scales;
    lm_rounding m_rounding, v_rounding;
};

/* `index` is the first moment's row-major index in its tensor. */
template <int N>
static __device__ __forceinline__ pack<uint8_t, N> codes_of(const pack<float, N> &moments, float scale,
                                                            const lm_code_curve &curve, bool is_signed,
                                                            const lm_rounding &rounding, int64_t index) {
    float inverse = lm_inverse_scale(scale);
    pack<uint8_t, N> result;
#pragma unroll
    for (int k = 0; k < N; k++) {
        float magnitude = fabsf(moments[k]) * inverse, level = curve.top_level;
#pragma unroll
        for (int line = 0; line < LM_CODE_LINES; line++)
            level = fminf(level, curve.slopes[line] * magnitude + curve.offsets[line]);
        level = fmaxf(level, (magnitude - 1) * curve.top_slope + curve.top_level);
        int64_t draw = rounding.first_draw + index + k;
        level += lm_code_draw(lm_rounding_key(rounding.key, draw), (uint32_t)draw);
        int zero = lm_zero_code(is_signed), distance = (int)fminf(level, curve.top_level);
        result.values[k] =
            (uint8_t)(moments[k] < 0 ? max(zero - distance, 0) : max(zero + distance, (int)LM_LOWEST_V_CODE));
    }
    return result;
}

/* Every thread gets the maximum of each of the two values over the thread block. */
static __device__ __forceinline__ float2 block_maxima(float2 own) {
    __shared__ float2 warps[THREADS / WARP];
    own = {warp_max(own.x), warp_max(own.y)};
    if (threadIdx.x % WARP == 0) warps[threadIdx.x / WARP] = own;
    __syncthreads();
    for (unsigned warp = 0; warp < blockDim.x / WARP; warp++)
        own = {fmaxf(own.x, warps[warp].x), fmaxf(own.y, warps[warp].y)};
    return own;
}

/* A thread block takes one quantization block at a time, and holds its new moments in registers until their scales are
 * known. N divides the width, so that no pack crosses the end of a row. */
template <int N>
static __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    adam_8bit_kernel(const __grid_constant__ job_table<adam_8bit_job> table, lm_code_curve m_curve,
                     lm_code_curve v_curve) {
    constexpr int PACKS = OWN_ELEMENTS / N;
    __shared__ float m_book[LM_CODES], v_book[LM_CODES];
    for (int code = (int)threadIdx.x; code < LM_CODES; code += (int)blockDim.x) {
        m_book[code] = lm_code_value(code, true);
        v_book[code] = lm_code_value(code, false);
    }
    for (int64_t next = blockIdx.x; next < table.blocks; next += gridDim.x) {
        const adam_8bit_job &job = table.job_of(next);
        const adam_step &step = job.step;
        int64_t block = next - job.first_block;
        auto coords = [&](int p) {
            pack_coords at = step.shape.coords((block * PACKS + p) * blockDim.x + threadIdx.x);
            return pack_coords{at.row, at.col, at.row < step.shape.rows ? N : 0};
        };
        float2 scale = {job.m_scales[block], job.v_scales[block]}, largest = {0, 0};
        pack<float, N> weights[PACKS], gradients[PACKS], m[PACKS], v[PACKS];
        pack<uint8_t, N> m_codes[PACKS], v_codes[PACKS];
#pragma unroll
        for (int p = 0; p < PACKS; p++) {
            pack_coords at = coords(p);
            weights[p] = step.read_weights<N>(at);
            gradients[p] = step.read_gradients<N>(at);
            m_codes[p] = load<N>(job.m[at.row] + at.col, at.left);
            v_codes[p] = load<N>(job.v[at.row] + at.col, at.left);
        }
        __syncthreads(); /* The codebooks are written, and the previous block's maxima have been read. */
#pragma unroll
        for (int p = 0; p < PACKS; p++) {
            pack_coords at = coords(p);
#pragma unroll
            for (int k = 0; k < N; k++) {
                bool counts = at.left > 0 && fabsf(gradients[p][k]) <= FLT_MAX;
                m[p].set(k, counts ? m_book[m_codes[p].values[k]] * scale.x : 0);
                v[p].set(k, counts ? v_book[v_codes[p].values[k]] * scale.y : 0);
                if (!counts) gradients[p].set(k, 0);
            }
            step.take(m[p], v[p], weights[p], gradients[p], at);
#pragma unroll
            for (int k = 0; k < N; k++)
                largest = {fmaxf(largest.x, fabsf(m[p][k])), fmaxf(largest.y, v[p][k])};
        }
        scale = block_maxima(largest);
        if (threadIdx.x == 0) job.m_scales[block] = scale.x, job.v_scales[block] = scale.y;
#pragma unroll
        for (int p = 0; p < PACKS; p++) {
            pack_coords at = coords(p);
            int64_t index = at.row * step.shape.cols + at.col;
            store(job.m[at.row] + at.col, codes_of(m[p], scale.x, m_curve, true, job.m_rounding, index), at.left);
            store(job.v[at.row] + at.col, codes_of(v[p], scale.y, v_curve, false, job.v_rounding, index), at.left);
        }
    }
}

/* This runs those of the jobs whose packs have N elements. */
template <int N> static void run_8bit_jobs(lm_device *device, const lm_adam_8bit_job *jobs, int64_t count) {
    unsigned threads = (unsigned)(jobs->block / OWN_ELEMENTS);
    assert(jobs->block % OWN_ELEMENTS == 0 && threads % WARP == 0 && threads <= THREADS);
    int64_t resident = (int64_t)lm_cuda_of(device)->multiprocessors * (RESIDENT_BLOCKS * THREADS / threads);
    auto add = [&](job_list<adam_8bit_job> &list, int64_t i) {
        const lm_adam_8bit_job &given = jobs[i];
        lm_tensor weight = given.adam.weight;
        assert(given.block == jobs->block);
        if ((weight.cols % FLOATS == 0 ? FLOATS : 1) != N) return;
        adam_8bit_job &job = list.add(lm_ceil_div(weight.rows * weight.cols, given.block));
        job = {job.first_block,
               step_of(given.adam, N),
               matrix_of<uint8_t>(given.adam.m),
               matrix_of<uint8_t>(given.adam.v),
               vector_of<float>(given.m_scales),
               vector_of<float>(given.v_scales),
               given.adam.m_rounding,
               given.adam.v_rounding};
    };
    launch_jobs<adam_8bit_job>(device, count, add, [&](const job_table<adam_8bit_job> &table) {
        launch(device, "adam_8bit", adam_8bit_kernel<N>, {grid_size(lm_min(table.blocks, resident)), threads}, table,
               lm_code_curve_of(true), lm_code_curve_of(false));
    });
}

static void adam_8bit(lm_device *device, const lm_adam_8bit_job *jobs, int64_t count) {
    if (count == 0) return;
    run_8bit_jobs<FLOATS>(device, jobs, count);
    run_8bit_jobs<1>(device, jobs, count);
}

void lm_cuda_install_adam(lm_device *device) {
    device->adam = adam;
    device->adam_8bit = adam_8bit;
}
