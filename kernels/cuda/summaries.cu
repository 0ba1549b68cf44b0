/* Sums, norms and largest magnitudes of a tensor, its rows or its columns, in fp64. Where the results are too few to
 * fill a card, each is cut into parts, which a second kernel joins. The parts depend on the shape alone. */
#include "kernels/cuda/packs.cuh"

constexpr int THREADS = 256;
constexpr int BATCH = 4;                  /* loads that a thread has under way */
constexpr int64_t BUSY_THREADS = 1 << 17; /* enough for any card's bandwidth */
constexpr int64_t MOST_PARTS = 2048;

template <class T> constexpr int WIDTH = 16 / sizeof(T);

struct summaries {
    lm_summary summary;
    float *out;
    int64_t count, out_stride, parts;
    double *partials; /* [count, parts] */

    __device__ __forceinline__ double joined(double a, double b) const {
        return summary == LM_LARGEST_MAGNITUDE ? fmax(a, b) : a + b;
    }

    __device__ __forceinline__ double with(double total, double x) const {
        return summary == LM_LARGEST_MAGNITUDE ? fmax(total, fabs(x)) : total + x * (summary == LM_NORM ? x : 1);
    }

    /* Over each run of `lanes` lanes, a power of two. */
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

static __device__ __forceinline__ int64_t thread_index() {
    return (int64_t)blockIdx.x * THREADS + threadIdx.x;
}

/* Each result covers `packs` consecutive packs: a row, or everything. Each of its parts has `lanes` threads. */
template <class T>
static __global__ void __launch_bounds__(THREADS)
    runs_kernel(summaries s, matrix<T> x, pack_grid shape, int64_t packs, int lanes) {
    int64_t step = s.parts * lanes, index = thread_index() / step, first = thread_index() - index * step;
    double total = 0;
    for (int64_t next = first; index < s.count && next < packs; next += BATCH * step) {
        pack<T, WIDTH<T>> values[BATCH];
#pragma unroll
        for (int b = 0; b < BATCH; b++) {
            pack_place at = next + b * step < packs ? shape.place(index * packs + next + b * step) : pack_place{};
            values[b] = load<WIDTH<T>>(x[at.row] + at.col, at.left);
        }
#pragma unroll
        for (int k = 0; k < BATCH * WIDTH<T>; k++)
            total = s.with(total, values[k / WIDTH<T>][k % WIDTH<T>]);
    }
    total = s.over_lanes(total, lanes);
    if (index < s.count && (int)first % lanes == 0) s.finish_part(index, (int)first / lanes, total);
}

/* A thread takes one pack of columns in every `parts`-th row. */
template <class T>
static __global__ void __launch_bounds__(THREADS) columns_kernel(summaries s, matrix<T> x, pack_grid shape) {
    pack_place at = shape.place(thread_index());
    if (at.row >= s.parts) return;
    double totals[WIDTH<T>] = {};
    for (int64_t row = at.row; row < shape.rows; row += BATCH * s.parts) {
        pack<T, WIDTH<T>> values[BATCH];
#pragma unroll
        for (int b = 0; b < BATCH; b++)
            values[b] = load<WIDTH<T>>(x[row + b * s.parts] + at.col, row + b * s.parts < shape.rows ? at.left : 0);
#pragma unroll
        for (int k = 0; k < BATCH * WIDTH<T>; k++)
            totals[k % WIDTH<T>] = s.with(totals[k % WIDTH<T>], values[k / WIDTH<T>][k % WIDTH<T>]);
    }
#pragma unroll
    for (int k = 0; k < WIDTH<T>; k++)
        if (k < at.left) s.finish_part(at.col + k, at.row, totals[k]);
}

static __global__ void __launch_bounds__(THREADS) join_kernel(summaries s, int lanes) {
    int64_t index = thread_index() / lanes, lane = threadIdx.x % lanes;
    double total = 0;
#pragma unroll 8
    for (int64_t part = lane; part < (index < s.count ? s.parts : 0); part += lanes)
        total = s.joined(total, s.partials[index * s.parts + part]);
    total = s.over_lanes(total, lanes);
    if (index < s.count && lane == 0) s.finish(index, total);
}

static int lanes_for(int64_t terms) {
    int lanes = 1;
    while (lanes < WARP && (int64_t)lanes * BATCH < terms)
        lanes *= 2;
    return lanes;
}

/* With `threads` for one part of every result, each of which would otherwise make `loads` loads. */
static int64_t parts_for(int64_t threads, int64_t loads) {
    return lm_max(1, lm_min(lm_min(BUSY_THREADS / lm_max(threads, 1), MOST_PARTS), loads / BATCH / 4));
}

static launch_shape enough_for(int64_t threads) {
    return {grid_size(lm_ceil_div(threads, THREADS)), THREADS};
}

static void summarize(lm_device *device, lm_tensor out, lm_tensor x, lm_summary summary) {
    static_assert(BUSY_THREADS * PACK * sizeof(double) <= LM_CUDA_SCRATCH_BYTES);
    summaries s = {summary,
                   matrix_of<float>(out).data,
                   out.rows * out.cols,
                   out.rows > 1 ? out.stride : 1,
                   1,
                   static_cast<double *>(lm_cuda_of(device)->scratch)};
    with_compute_type(x.dtype, [&](auto zero) {
        using T = decltype(zero);
        pack_grid shape(x, WIDTH<T>);
        if (out.cols > 1) {
            s.parts = parts_for(shape.in_row, x.rows);
            launch(device, "summarize", columns_kernel<T>, enough_for(s.parts * shape.in_row), s, matrix_of<T>(x),
                   shape);
            return;
        }
        int64_t packs = out.rows > 1 ? shape.in_row : shape.count();
        int lanes = lanes_for(packs);
        s.parts = parts_for(s.count * lanes, packs / lanes);
        launch(device, "summarize", runs_kernel<T>, enough_for(s.count * s.parts * lanes), s, matrix_of<T>(x), shape,
               packs, lanes);
    });
    int lanes = lanes_for(s.parts);
    if (s.parts > 1) launch(device, "summarize", join_kernel, enough_for(s.count * lanes), s, lanes);
}

void lm_cuda_install_summaries(lm_device *device) {
    device->summarize = summarize;
}
