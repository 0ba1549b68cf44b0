/* Many tensors are summed in fp64 in two launches. The first sums the parts of them all, and the second adds each
 * tensor's parts to its total. A tensor's parts depend on its shape alone. */
#include "kernels/cuda/packs.cuh"

constexpr int THREADS = 256;
constexpr int FLOATS = 4; /* This many make 16 bytes. */
constexpr int PART_PACKS = 8 * THREADS, MOST_PARTS = 4096;
constexpr int JOBS_A_LAUNCH = 56; /* The jobs are kernel arguments, which may have 4 KiB. */

struct sum_job {
    double *total;
    const void *x;
    int64_t stride;
    pack_grid shape;
    int first_part;
    int16_t parts;
    bool squares, is_bf16;
};

struct sum_jobs {
    sum_job list[JOBS_A_LAUNCH];
    int count;
};

/* Only thread 0 gets the sum. */
static __device__ __forceinline__ double block_sum(double value) {
    __shared__ double warps[THREADS / WARP];
    value = warp_sum(value);
    if (threadIdx.x % WARP == 0) warps[threadIdx.x / WARP] = value;
    __syncthreads();
    for (int warp = 1; threadIdx.x == 0 && warp < THREADS / WARP; warp++)
        value += warps[warp];
    return value;
}

/* Every GPU from sm_80 on holds six such blocks in a multiprocessor. */
static __global__ void __launch_bounds__(THREADS, 6) partial_sums_kernel(double *partials, sum_jobs jobs) {
    int own = jobs.count - 1;
    while (jobs.list[own].first_part > (int)blockIdx.x)
        own--;
    const sum_job job = jobs.list[own];
    double sum = 0;
    for (int64_t index = ((int64_t)blockIdx.x - job.first_part) * THREADS + threadIdx.x; index < job.shape.count();
         index += (int64_t)job.parts * THREADS) {
        pack_coords at = job.shape.coords(index);
        pack<float, FLOATS> values = load_widened<FLOATS>(job.x, job.is_bf16, at.row * job.stride + at.col, at.left);
#pragma unroll
        for (int k = 0; k < FLOATS; k++)
            sum += (double)values[k] * (job.squares ? values[k] : 1.0f);
    }
    sum = block_sum(sum);
    if (threadIdx.x == 0) partials[blockIdx.x] = sum;
}

static __global__ void __launch_bounds__(THREADS) totals_kernel(const double *partials, sum_jobs jobs) {
    const sum_job job = jobs.list[blockIdx.x];
    double sum = 0;
    for (int i = (int)threadIdx.x; i < job.parts; i += THREADS)
        sum += partials[job.first_part + i];
    sum = block_sum(sum);
    if (threadIdx.x == 0) *job.total += sum;
}

static void add_sums(lm_device *device, const lm_sum_job *jobs, int64_t count) {
    static_assert(sizeof(double *) + sizeof(sum_jobs) <= 4096 && MOST_PARTS <= INT16_MAX);
    static_assert(sizeof(double) * JOBS_A_LAUNCH * MOST_PARTS <= LM_CUDA_SCRATCH_BYTES);
    double *partials = static_cast<double *>(lm_cuda_of(device)->scratch);
    for (int64_t done = 0; done < count; done += JOBS_A_LAUNCH) {
        sum_jobs taken = {{}, (int)lm_min(JOBS_A_LAUNCH, count - done)};
        int blocks = 0;
        for (int i = 0; i < taken.count; i++) {
            const lm_sum_job &job = jobs[done + i];
            pack_grid shape(job.x, FLOATS);
            auto parts = (int16_t)lm_min(lm_ceil_div(shape.count(), PART_PACKS), MOST_PARTS);
            bool is_bf16 = job.x.dtype == LM_BF16;
            assert(is_bf16 || job.x.dtype == LM_F32);
            taken.list[i] = {
                vector_of<double>(job.total), job.x.data, job.x.stride, shape, blocks, parts, job.squares, is_bf16};
            blocks += parts;
        }
        launch(device, "add_sums", partial_sums_kernel, {grid_size(blocks), THREADS}, partials, taken);
        launch(device, "add_sums", totals_kernel, {grid_size(taken.count), THREADS}, partials, taken);
    }
}

void lm_cuda_install_sums(lm_device *device) {
    device->add_sums = add_sums;
}
