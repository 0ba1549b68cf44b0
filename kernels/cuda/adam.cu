/* Adam's step, which also scales the gradient and writes the 16-bit copy of the weight. With fp32 moments, one launch
 * takes every tensor: the jobs go to the scratch memory as a table, where each block looks up its own. */
#include <float.h>

#include "kernels/codebook.h"
#include "kernels/cuda/packs.cuh"

constexpr int THREADS = 256;
constexpr int FLOATS = 4;                /* in 16 bytes */
constexpr int BLOCK_PACKS = 8 * THREADS; /* enough to hide the look-up */
constexpr int JOBS_A_LAUNCH = 1024;      /* a model of 113 layers */

template <class Moment> struct adam_tensors {
    pack_grid shape;
    matrix<float> weight, gradient;
    matrix<Moment> m, v;
    matrix<uint16_t> rounded;
    bool rounds_to_bf16;
    float gradient_scale, rest1, beta2, rest2, decay, step_size, root_scale, eps; /* rest = 1 - beta */

    /* Moves the moments, and stores the new weights. */
    template <int N>
    __device__ __forceinline__ void step(pack<float, N> &ms, pack<float, N> &vs, pack<float, N> weights,
                                         const pack<float, N> &gradients, pack_place at) const {
#pragma unroll
        for (int k = 0; k < N; k++) {
            float g = gradient_scale * gradients[k];
            ms.set(k, ms[k] + rest1 * (g - ms[k]));
            vs.set(k, beta2 * vs[k] + rest2 * g * g);
            weights.set(k, decay * weights[k] - step_size * (ms[k] / (root_scale * sqrtf(vs[k]) + eps)));
        }
        store(weight[at.row] + at.col, weights, at.left);
        if (!rounded.data) return;
        if (rounds_to_bf16)
            store(reinterpret_cast<__nv_bfloat16 *>(rounded[at.row] + at.col), converted<__nv_bfloat16>(weights),
                  at.left);
        else
            store(reinterpret_cast<__half *>(rounded[at.row] + at.col), converted<__half>(weights), at.left);
    }
};

template <class Moment> static adam_tensors<Moment> tensors_of(const lm_adam_job &job, int pack_width) {
    assert(!job.rounded.data || job.rounded.dtype == LM_BF16 || job.rounded.dtype == LM_F16);
    return {pack_grid(job.weight, pack_width),
            matrix_of<float>(job.weight),
            matrix_of<float>(job.gradient),
            matrix_of<Moment>(job.m),
            matrix_of<Moment>(job.v),
            {static_cast<uint16_t *>(job.rounded.data), job.rounded.stride},
            job.rounded.dtype == LM_BF16,
            (float)job.gradient_scale,
            (float)(1 - job.beta1),
            (float)job.beta2,
            (float)(1 - job.beta2),
            (float)job.decay,
            (float)job.step_size,
            (float)job.root_scale,
            (float)job.eps};
}

struct device_job {
    int64_t first_block;
    adam_tensors<float> tensors;
};

static __global__ void __launch_bounds__(THREADS) adam_kernel(const device_job *jobs, int count) {
    int low = 0;
    for (int high = count; high - low > 1;) {
        int middle = (low + high) / 2;
        if (jobs[middle].first_block <= blockIdx.x)
            low = middle;
        else
            high = middle;
    }
    const adam_tensors<float> job = jobs[low].tensors;
    int64_t first = (blockIdx.x - jobs[low].first_block) * BLOCK_PACKS;
    for (int64_t index = first + threadIdx.x; index < first + BLOCK_PACKS && index < job.shape.count();
         index += THREADS) {
        pack_place at = job.shape.place(index);
        float *m_at = job.m[at.row] + at.col, *v_at = job.v[at.row] + at.col;
        pack<float, FLOATS> m = load<FLOATS>(m_at, at.left), v = load<FLOATS>(v_at, at.left);
        job.step(m, v, load<FLOATS>(job.weight[at.row] + at.col, at.left),
                 load<FLOATS>(job.gradient[at.row] + at.col, at.left), at);
        store(m_at, m, at.left);
        store(v_at, v, at.left);
    }
}

static void adam(lm_device *device, const lm_adam_job *jobs, int64_t count) {
    void *scratch = lm_cuda_of(device)->scratch;
    device_job table[JOBS_A_LAUNCH];
    for (int64_t done = 0; done < count; done += JOBS_A_LAUNCH) {
        int64_t taken = lm_min(JOBS_A_LAUNCH, count - done), bytes = taken * (int64_t)sizeof *table, blocks = 0;
        for (int64_t i = 0; i < taken; i++) {
            table[i] = {blocks, tensors_of<float>(jobs[done + i], FLOATS)};
            blocks += lm_ceil_div(table[i].tensors.shape.count(), BLOCK_PACKS);
        }
        device->upload(device, {scratch, LM_U8, 1, bytes, bytes}, table);
        launch(device, "adam", adam_kernel, {grid_size(blocks), THREADS}, static_cast<const device_job *>(scratch),
               (int)taken);
    }
}

constexpr int OWN_ELEMENTS = LM_LARGEST_CODE_BLOCK / THREADS, RESIDENT_BLOCKS = 2;

/* What one of the two moments needs beside its codes. */
struct coded_moment {
    float *scales;
    lm_code_curve curve;

    template <int N>
    __device__ __forceinline__ pack<uint8_t, N> codes(const pack<float, N> &moments, float scale,
                                                      bool is_signed) const {
        float inverse = 1 / fmaxf(scale, FLT_MIN);
        pack<uint8_t, N> result;
#pragma unroll
        for (int k = 0; k < N; k++) {
            float magnitude = fabsf(moments[k]) * inverse, rank = curve.last_rank;
#pragma unroll
            for (int line = 0; line < LM_CODE_LINES; line++)
                rank = fminf(rank, curve.slopes[line] * magnitude + curve.offsets[line]);
            int code = magnitude > curve.last_tie ? LM_CODES - 1 : lm_zero_code(is_signed) + (int)rank;
            if (is_signed && moments[k] < 0) code = lm_zero_code(is_signed) - max((int)rank, 1);
            result.values[k] = (uint8_t)code;
        }
        return result;
    }
};

/* The largest of each over the block, for every thread. */
static __device__ __forceinline__ float2 block_maxima(float2 own) {
    __shared__ float2 warps[THREADS / WARP];
    own = {warp_max(own.x), warp_max(own.y)};
    if (threadIdx.x % WARP == 0) warps[threadIdx.x / WARP] = own;
    __syncthreads();
    for (unsigned warp = 0; warp < blockDim.x / WARP; warp++)
        own = {fmaxf(own.x, warps[warp].x), fmaxf(own.y, warps[warp].y)};
    return own;
}

/* A block of threads takes one block of codes at a time, and holds its new moments in registers until their scales are
 * known. N divides the width, so that no pack crosses the end of a row. */
template <int N>
static __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    adam_8bit_kernel(adam_tensors<uint8_t> job, coded_moment first, coded_moment second, int64_t blocks) {
    constexpr int PACKS = OWN_ELEMENTS / N;
    __shared__ float m_book[LM_CODES], v_book[LM_CODES];
    for (int code = (int)threadIdx.x; code < LM_CODES; code += (int)blockDim.x) {
        m_book[code] = lm_code_value(code, true);
        v_book[code] = lm_code_value(code, false);
    }
    for (int64_t block = blockIdx.x; block < blocks; block += gridDim.x) {
        auto place = [&](int p) {
            pack_place at = job.shape.place((block * PACKS + p) * blockDim.x + threadIdx.x);
            return pack_place{at.row, at.col, at.row < job.shape.rows ? N : 0};
        };
        float2 scale = {first.scales[block], second.scales[block]}, largest = {0, 0};
        pack<float, N> weights[PACKS], gradients[PACKS], m[PACKS], v[PACKS];
        pack<uint8_t, N> m_codes[PACKS], v_codes[PACKS];
#pragma unroll
        for (int p = 0; p < PACKS; p++) {
            pack_place at = place(p);
            weights[p] = load<N>(job.weight[at.row] + at.col, at.left);
            gradients[p] = load<N>(job.gradient[at.row] + at.col, at.left);
            m_codes[p] = load<N>(job.m[at.row] + at.col, at.left);
            v_codes[p] = load<N>(job.v[at.row] + at.col, at.left);
        }
        __syncthreads(); /* the books are written, and the last block's maxima are read */
#pragma unroll
        for (int p = 0; p < PACKS; p++) {
            pack_place at = place(p);
#pragma unroll
            for (int k = 0; k < N; k++) {
                bool counts = at.left > 0 && fabsf(gradients[p][k]) <= FLT_MAX;
                m[p].set(k, counts ? m_book[m_codes[p].values[k]] * scale.x : 0);
                v[p].set(k, counts ? v_book[v_codes[p].values[k]] * scale.y : 0);
                if (!counts) gradients[p].set(k, 0);
            }
            job.step(m[p], v[p], weights[p], gradients[p], at);
#pragma unroll
            for (int k = 0; k < N; k++)
                largest = {fmaxf(largest.x, fabsf(m[p][k])), fmaxf(largest.y, v[p][k])};
        }
        scale = block_maxima(largest);
        if (threadIdx.x == 0) first.scales[block] = scale.x, second.scales[block] = scale.y;
#pragma unroll
        for (int p = 0; p < PACKS; p++) {
            pack_place at = place(p);
            store(job.m[at.row] + at.col, first.codes(m[p], scale.x, true), at.left);
            store(job.v[at.row] + at.col, second.codes(v[p], scale.y, false), at.left);
        }
    }
}

static void adam_8bit(lm_device *device, const lm_adam_8bit_job *job) {
    lm_tensor weight = job->adam.weight;
    unsigned threads = (unsigned)(job->block / OWN_ELEMENTS);
    assert(job->block % OWN_ELEMENTS == 0 && threads % WARP == 0 && threads <= THREADS);
    int width = weight.cols % FLOATS == 0 ? FLOATS : 1;
    int64_t blocks = lm_ceil_div(weight.rows * weight.cols, job->block);
    int64_t resident = (int64_t)lm_cuda_of(device)->multiprocessors * (RESIDENT_BLOCKS * THREADS / threads);
    launch(device, "adam_8bit", width == 1 ? adam_8bit_kernel<1> : adam_8bit_kernel<FLOATS>,
           {grid_size(lm_min(blocks, resident)), threads}, tensors_of<uint8_t>(job->adam, width),
           coded_moment{vector_of<float>(job->m_scales), lm_code_curve_of(true)},
           coded_moment{vector_of<float>(job->v_scales), lm_code_curve_of(false)}, blocks);
}

void lm_cuda_install_adam(lm_device *device) {
    device->adam = adam;
    device->adam_8bit = adam_8bit;
}
