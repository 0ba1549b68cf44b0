/* These kernels reduce a tensor, its rows or its columns to sums, norms or largest magnitudes, in fp64. Where the
 * results are too few to fill a GPU, each is cut into parts, which a second kernel joins. The parts depend on the shape
 * alone. Each of the two kernels serves a whole list of jobs. */
#include "kernels/cuda/jobs.cuh"

constexpr int THREADS = 256;
constexpr int BATCH = 4;                  /* A thread has this many loads in flight. */
constexpr int64_t BUSY_THREADS = 1 << 17; /* These saturate any GPU's memory bandwidth. */
constexpr int64_t MOST_PARTS = 2048;

template <class T> constexpr int WIDTH = 16 / sizeof(T);

struct summary_job {
    int64_t first_block, first_join_block;
    lm_summary summary;
    lm_tensor x;
    pack_grid shape;
    bool of_columns;
    int64_t packs;         /* A row's result, or the whole tensor's, covers this many packs. */
    int lanes, join_lanes; /* These threads reduce one part of such a result, and join any result's parts. */
    float *out;
    int64_t count, out_stride, parts;
    double *partials; /* [count, parts] */

    __device__ __forceinline__ double joined(double a, double b) const {
        return summary == LM_LARGEST_MAGNITUDE ? fmax(a, b) : a + b;
    }

    __device__ __forceinline__ double with(double total, double x) const {
        return summary == LM_LARGEST_MAGNITUDE ? fmax(total, fabs(x)) : total + x * (summary == LM_NORM ? x : 1);
    }

    /* This reduces over each run of `lanes` lanes, which is a power of two. */
    __device__ __forceinline__ double over_lanes(double total, int lanes) const {
        for (int distance = lanes / 2; distance > 0; distance /= 2)
            total = joined(total, __shfl_xor_sync(ALL_LANES, total, distance));
        return total;
    }

    __device__ __forceinline__ void finish(int64_t index, double total) const {
        out[index * out_stride] = (float)(summary == LM_NORM ? sqrt(total) : total);
    }

    __device__ __forceinline__ void finish_part(int64_t index, int64_t part, double total) const {
        if (parts == 1)
            finish(index, total);
        else
            partials[index * parts + part] = total;
    }
};

template <class T> static __device__ __forceinline__ void summarize_runs(const summary_job &s, int64_t thread) {
    const matrix<T> x = {static_cast<T *>(s.x.data), s.x.stride};
    int64_t step = s.parts * s.lanes, index = thread / step, first = thread - index * step;
    double total = 0;
    for (int64_t next = first; index < s.count && next < s.packs; next += BATCH * step) {
        pack<T, WIDTH<T>> values[BATCH];
#pragma unroll
        for (int b = 0; b < BATCH; b++) {
            int64_t own = next + b * step;
            pack_coords at = own < s.packs ? s.shape.coords(index * s.packs + own) : pack_coords{};
            values[b] = load<WIDTH<T>>(x[at.row] + at.col, at.left);
        }
#pragma unroll
        for (int k = 0; k < BATCH * WIDTH<T>; k++)
            total = s.with(total, values[k / WIDTH<T>][k % WIDTH<T>]);
    }
    total = s.over_lanes(total, s.lanes);
    if (index < s.count && (int)first % s.lanes == 0) s.finish_part(index, (int)first / s.lanes, total);
}

/* A thread takes one pack of columns in every `parts`-th row. */
template <class T> static __device__ __forceinline__ void summarize_columns(const summary_job &s, int64_t thread) {
    const matrix<T> x = {static_cast<T *>(s.x.data), s.x.stride};
    pack_coords at = s.shape.coords(thread);
    if (at.row >= s.parts) return;
    double totals[WIDTH<T>] = {};
    for (int64_t row = at.row; row < s.shape.rows; row += BATCH * s.parts) {
        pack<T, WIDTH<T>> values[BATCH];
#pragma unroll
        for (int b = 0; b < BATCH; b++)
            values[b] = load<WIDTH<T>>(x[row + b * s.parts] + at.col, row + b * s.parts < s.shape.rows ? at.left : 0);
#pragma unroll
        for (int k = 0; k < BATCH * WIDTH<T>; k++)
            totals[k % WIDTH<T>] = s.with(totals[k % WIDTH<T>], values[k / WIDTH<T>][k % WIDTH<T>]);
    }
#pragma unroll
    for (int k = 0; k < WIDTH<T>; k++)
        if (k < at.left) s.finish_part(at.col + k, at.row, totals[k]);
}

static __global__ void __launch_bounds__(THREADS) parts_kernel(const __grid_constant__ job_table<summary_job> table) {
    const summary_job s = table.job_of(blockIdx.x);
    int64_t thread = (blockIdx.x - s.first_block) * THREADS + threadIdx.x;
    with_type(s.x.dtype, [&](auto zero) {
        if (s.of_columns)
            summarize_columns<decltype(zero)>(s, thread);
        else
            summarize_runs<decltype(zero)>(s, thread);
    });
}

static __global__ void __launch_bounds__(THREADS) join_kernel(const __grid_constant__ job_table<summary_job> table) {
    const summary_job s = table.job_of(blockIdx.x, &summary_job::first_join_block);
    int64_t index = ((blockIdx.x - s.first_join_block) * THREADS + threadIdx.x) / s.join_lanes;
    int64_t lane = threadIdx.x % s.join_lanes;
    double total = 0;
#pragma unroll 8
    for (int64_t part = lane; part < (index < s.count ? s.parts : 0); part += s.join_lanes)
        total = s.joined(total, s.partials[index * s.parts + part]);
    total = s.over_lanes(total, s.join_lanes);
    if (index < s.count && lane == 0) s.finish(index, total);
}

static int lanes_for(int64_t terms) {
    int lanes = 1;
    while (lanes < WARP && (int64_t)lanes * BATCH < terms)
        lanes *= 2;
    return lanes;
}

/* This chooses the number of parts. Without a cut, `threads` threads would each make `loads` loads. */
static int64_t parts_for(int64_t threads, int64_t loads) {
    return lm_max(1, lm_min(lm_min(BUSY_THREADS / lm_max(threads, 1), MOST_PARTS), loads / BATCH / 4));
}

/* The job's blocks and partial sums are still to be given their positions. */
static summary_job job_for(const lm_summary_job &given) {
    lm_tensor out = given.out;
    summary_job s = {};
    s.summary = given.summary;
    s.x = given.x;
    s.shape = pack_grid(s.x, s.x.dtype == LM_F32 ? WIDTH<float> : WIDTH<__half>);
    s.of_columns = out.cols > 1;
    s.out = matrix_of<float>(out).data;
    s.count = out.rows * out.cols;
    s.out_stride = out.rows > 1 ? out.stride : 1;
    s.packs = out.rows > 1 ? s.shape.in_row : s.shape.count();
    s.lanes = lanes_for(s.packs);
    s.parts = s.of_columns ? parts_for(s.shape.in_row, s.x.rows) : parts_for(s.count * s.lanes, s.packs / s.lanes);
    s.join_lanes = lanes_for(s.parts);
    return s;
}

/* A pair of launches takes as many jobs as have their partial sums fit in the scratch memory. */
static void multi_summarize(lm_device *device, const lm_summary_job *jobs, int64_t count) {
    constexpr int64_t MOST_PARTIALS = LM_CUDA_SCRATCH_BYTES / sizeof(double);
    static_assert(BUSY_THREADS * PACK <= MOST_PARTIALS);
    job_list<summary_job> list(device);
    for (int64_t next = 0; next < count && !device->failure;) {
        int64_t partials = 0, join_blocks = 0;
        for (; next < count && !list.is_full(); next++) {
            summary_job s = job_for(jobs[next]);
            int64_t own_partials = s.parts > 1 ? s.count * s.parts : 0;
            if (partials + own_partials > MOST_PARTIALS) break;
            int64_t threads = s.parts * (s.of_columns ? s.shape.in_row : s.count * s.lanes);
            summary_job &listed = list.add(lm_ceil_div(threads, THREADS));
            s.first_block = listed.first_block;
            s.first_join_block = join_blocks;
            s.partials = static_cast<double *>(lm_cuda_of(device)->scratch) + partials;
            listed = s;
            partials += own_partials;
            if (s.parts > 1) join_blocks += lm_ceil_div(s.count * s.join_lanes, THREADS);
        }
        job_table<summary_job> table = list.take_table();
        launch(device, "summarize", parts_kernel, {grid_size(table.blocks), THREADS}, table);
        launch(device, "summarize", join_kernel, {grid_size(join_blocks), THREADS}, table);
    }
}

void lm_cuda_install_summaries(lm_device *device) {
    device->multi_summarize = multi_summarize;
}
