/* One launch finds the q of many thin matrices by Householder QR in fp64, with a block for each matrix. The block keeps
 * the matrix in the scratch memory as a set of vectors, and a warp works on one vector at a time. Entry i of a vector
 * always belongs to lane i % WARP, so accesses are coalesced and lanes exchange values by shuffles alone. */
#include "kernels/cuda/jobs.cuh"

constexpr int THREADS = 512, WARPS = THREADS / WARP;

/* A block's time grows as length * count^2, so larger matrices go to cuSOLVER, which gives each the whole GPU.
 * The limits are estimates, and have not been measured on a GPU. */
constexpr int64_t MOST_LENGTH = 1 << 14, MOST_WORK = 1 << 26;

/* A remainder with a smaller sum of squares is a rounding error, since the least fp32 value has a square of 2e-90. */
constexpr double LEAST_SQUARES = 1e-200;

struct qr_job {
    int64_t first_block;
    matrix<float> q, x;
    double *vectors; /* [count, stride] */
    int length, count, stride;
    bool transposed;

    __device__ __forceinline__ double *vector(int i) const {
        return vectors + (int64_t)i * stride;
    }

    /* The whole block calls body(row, col, entry) for each element of x and its entry in the vectors. */
    template <class Body> __device__ __forceinline__ void for_each_element(Body body) const {
        int cols = transposed ? length : count;
        for (int index = (int)threadIdx.x; index < length * count; index += THREADS) {
            int row = index / cols, col = index % cols;
            body(row, col, transposed ? vector(row)[col] : vector(col)[row]);
        }
    }
};

/* This returns the lane's first entry in the run of WARP entries that holds entry j. */
static __device__ __forceinline__ int own_entry_near(int j) {
    return j / WARP * WARP + (int)threadIdx.x % WARP;
}

static __device__ __forceinline__ double broadcast_entry(const double *vector, int j) {
    return __shfl_sync(ALL_LANES, own_entry_near(j) == j ? vector[j] : 0.0, j % WARP);
}

/* Vector j becomes the u of the reflector I - u u^T that zeroes its entries after j. u is 0 before entry j, and u[j]
 * has the opposite sign to r[j, j]. If nothing is left of the vector, all of u is 0. */
static __device__ __forceinline__ void make_reflector(double *vector, int j, int length) {
    double squares = 0, first = broadcast_entry(vector, j);
    for (int i = own_entry_near(j); i < length; i += WARP)
        if (i >= j) squares += vector[i] * vector[i];
    squares = warp_sum(squares);
    double norm = sqrt(squares), scale = squares > LEAST_SQUARES ? 1 / sqrt(squares + norm * fabs(first)) : 0;
    for (int i = own_entry_near(0); i < length; i += WARP)
        vector[i] = i < j ? 0 : scale * (i == j ? first + copysign(norm, first) : vector[i]);
}

/* This multiplies the vector by I - u u^T, where u is reflector j. */
static __device__ __forceinline__ void reflect(double *__restrict__ vector, const double *__restrict__ u, int j,
                                               int length) {
    double dot = 0;
#pragma unroll 4
    for (int i = own_entry_near(j); i < length; i += WARP)
        dot += u[i] * vector[i];
    dot = warp_sum(dot);
#pragma unroll 4
    for (int i = own_entry_near(j); i < length; i += WARP)
        vector[i] -= dot * u[i];
}

/* Reflector j becomes column j of I - u u^T, with the sign that makes r[j, j] positive. */
static __device__ __forceinline__ void expand_reflector(double *u, int j, int length) {
    double first = broadcast_entry(u, j), sign = first > 0 ? -1 : 1;
    for (int i = own_entry_near(j); i < length; i += WARP)
        u[i] = sign * ((i == j ? 1 : 0) - first * u[i]);
}

/* This widens x into the vectors, and tells every thread whether all of x is finite. */
static __device__ __forceinline__ bool load_vectors(const qr_job &job) {
    __shared__ bool finite_in_warp[WARPS];
    bool finite = true;
    job.for_each_element([&](int row, int col, double &entry) {
        double value = job.x[row][col];
        finite = finite && isfinite(value);
        entry = value;
    });
    finite = __all_sync(ALL_LANES, finite);
    if (threadIdx.x % WARP == 0) finite_in_warp[threadIdx.x / WARP] = finite;
    __syncthreads();
    for (bool in_warp : finite_in_warp)
        finite = finite && in_warp;
    return finite;
}

/* In step j of either loop, the warps apply reflector j to the later vectors. The warp that has vector j + 1 also turns
 * it into a reflector or back, so one barrier a step is enough. Step -1 has no reflector. */
static __global__ void __launch_bounds__(THREADS) householder_kernel(const __grid_constant__ job_table<qr_job> table) {
    const qr_job job = table.begin()[blockIdx.x];
    int warp = (int)threadIdx.x / WARP;
    if (!load_vectors(job)) {
        job.for_each_element([&](int row, int col, double &) { job.q[row][col] = row == col ? 1 : 0; });
        return;
    }
    for (int j = -1; j < job.count - 1; j++) {
        for (int i = j + 1 + warp; i < job.count; i += WARPS) {
            if (j >= 0) reflect(job.vector(i), job.vector(j), j, job.length);
            if (i == j + 1) make_reflector(job.vector(i), i, job.length);
        }
        __syncthreads();
    }
    for (int j = job.count - 2; j >= -1; j--) {
        for (int i = j + 1 + warp; i < job.count; i += WARPS) {
            if (i == j + 1) expand_reflector(job.vector(i), i, job.length);
            if (j >= 0) reflect(job.vector(i), job.vector(j), j, job.length);
        }
        __syncthreads();
    }
    job.for_each_element([&](int row, int col, const double &entry) { job.q[row][col] = (float)entry; });
}

static bool suits_a_block(const lm_qr_job &job) {
    int64_t length = lm_max(job.x.rows, job.x.cols), count = lm_min(job.x.rows, job.x.cols);
    assert(count == (job.transposed ? job.x.rows : job.x.cols));
    return lm_qr_is_for_q_alone(&job) && length <= MOST_LENGTH && length * count * count <= MOST_WORK;
}

static void launch_list(lm_device *device, job_list<qr_job> &list) {
    job_table<qr_job> table = list.take_table();
    launch(device, "batched_qr", householder_kernel, {grid_size(table.blocks), THREADS}, table);
}

/* A launch takes as many matrices as fit in the scratch memory, which any one of them does. */
static void batched_qr(lm_device *device, const lm_qr_job *jobs, int64_t count, lm_tensor workspace) {
    constexpr int64_t CAPACITY = LM_CUDA_SCRATCH_BYTES / sizeof(double);
    static_assert(4 * MOST_LENGTH * MOST_WORK <= CAPACITY * CAPACITY);
    for (const lm_qr_job *job = jobs; job < jobs + count; job++)
        if (!suits_a_block(*job)) device->qr(device, job, workspace);

    job_list<qr_job> list(device);
    int64_t used = 0;
    for (const lm_qr_job *job = jobs; job < jobs + count; job++) {
        if (!suits_a_block(*job)) continue;
        int64_t length = lm_max(job->x.rows, job->x.cols), vectors = lm_min(job->x.rows, job->x.cols);
        int64_t stride = lm_ceil_div(length, WARP) * WARP;
        if (list.is_full() || used + vectors * stride > CAPACITY) {
            launch_list(device, list);
            used = 0;
        }
        qr_job &added = list.add(1);
        added.q = matrix_of<float>(job->q);
        added.x = matrix_of<float>(job->x);
        added.vectors = static_cast<double *>(lm_cuda_of(device)->scratch) + used;
        added.length = (int)length;
        added.count = (int)vectors;
        added.stride = (int)stride;
        added.transposed = job->transposed;
        used += vectors * stride;
    }
    launch_list(device, list);
}

void lm_cuda_install_batched_qr(lm_device *device) {
    device->batched_qr = batched_qr;
}
