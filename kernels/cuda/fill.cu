/* This kernel fills tensors with a constant or with random draws. */
#include "kernels/cuda/jobs.cuh"

constexpr int THREADS = 256;

struct fill_job {
    int64_t first_block;
    lm_fill_job fill;
    pack_grid shape;
};

/* sincospif needs no reduction of large angles, which would put an array on the stack. It takes the angle as it was
 * rounded in radians, so that the draw is the CPU's. */
static __device__ __forceinline__ float filling(const lm_fill_job &job, int64_t draw) {
    if (job.kind == LM_FILL_CONSTANT) return (float)job.offset;
    if (job.kind == LM_FILL_UNIFORM) return (float)(job.offset + job.scale * lm_uniform(job.key, draw));
    lm_polar pair = lm_normal_polar(job.key, draw / 2);
    float sine, cosine;
    sincospif((float)(pair.angle * M_1_PI), &sine, &cosine);
    return (float)job.scale * (pair.radius * (draw % 2 == 0 ? cosine : sine));
}

static __global__ void __launch_bounds__(THREADS) fill_kernel(const __grid_constant__ job_table<fill_job> table) {
    const fill_job &job = table.job_of(blockIdx.x);
    pack_coords at = job.shape.coords((blockIdx.x - job.first_block) * THREADS + threadIdx.x);
    if (at.row >= job.shape.rows) return;
    pack<float> values;
#pragma unroll
    for (int k = 0; k < PACK; k++)
        values.set(k, filling(job.fill, at.row * job.shape.cols + at.col + k));
    int64_t offset = at.row * job.fill.x.stride + at.col;
    if (job.fill.x.dtype == LM_U8)
        store(static_cast<uint8_t *>(job.fill.x.data) + offset, pack<uint8_t>{}, at.left);
    else
        with_type(job.fill.x.dtype, [&](auto zero) {
            using T = decltype(zero);
            store(static_cast<T *>(job.fill.x.data) + offset, converted<T>(values), at.left);
        });
}

static bool is_zeroing(const lm_fill_job &job) {
    return job.kind == LM_FILL_CONSTANT && job.offset == 0;
}

/* Zero has the same bits in every type. */
static lm_tensor as_bytes(lm_tensor x) {
    return {x.data, LM_U8, x.rows, x.cols * lm_dtype_bytes(x.dtype), x.stride * lm_dtype_bytes(x.dtype)};
}

static void zero_bytes(lm_device *device, lm_tensor x) {
    cudaStream_t stream = lm_cuda_of(device)->stream;
    if (device->failure || x.rows * x.cols == 0) return;
    lm_cuda_check(device,
                  x.rows == 1 || x.stride == x.cols ? cudaMemsetAsync(x.data, 0, x.rows * x.cols, stream)
                                                    : cudaMemset2DAsync(x.data, x.stride, 0, x.cols, x.rows, stream),
                  "fill");
}

static void multi_fill(lm_device *device, const lm_fill_job *jobs, int64_t count) {
    if (count == 1 && is_zeroing(*jobs)) return zero_bytes(device, as_bytes(jobs->x));
    auto add = [&](job_list<fill_job> &list, int64_t i) {
        lm_fill_job fill = jobs[i];
        assert(fill.x.dtype <= LM_F16 || is_zeroing(fill));
        if (fill.x.dtype > LM_F16) fill.x = as_bytes(fill.x);
        pack_grid shape(fill.x);
        fill_job &job = list.add(lm_ceil_div(shape.count(), THREADS));
        job.fill = fill;
        job.shape = shape;
    };
    launch_jobs<fill_job>(device, count, add, [&](const job_table<fill_job> &table) {
        launch(device, "fill", fill_kernel, {grid_size(table.blocks), THREADS}, table);
    });
}

void lm_cuda_install_fill(lm_device *device) {
    device->multi_fill = multi_fill;
}
