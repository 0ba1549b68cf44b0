/* These kernels gather from dense matrices and scatter-add into them, with a thread for each listed entry, or
 * for each bit of a mask. */
#include "kernels/cuda/jobs.cuh"

constexpr int THREADS = 256;

struct sparse_job {
    int64_t first_block;
    matrix<float> dense;
    pack_grid shape;
    float *values;
    const int32_t *indices;
    int64_t count;
    float factor;
    bool is_bit_mask;
};

template <bool GATHERS>
static __global__ void __launch_bounds__(THREADS) sparse_kernel(const __grid_constant__ job_table<sparse_job> table) {
    const sparse_job &job = table.job_of(blockIdx.x);
    int64_t i = (blockIdx.x - job.first_block) * THREADS + threadIdx.x;
    if (i >= job.count) return;
    int64_t index = job.is_bit_mask ? i : job.indices[i];
    if (job.is_bit_mask) {
        const int32_t *pair = job.indices + i / LM_MASK_BITS * 2;
        uint32_t bits = (uint32_t)pair[0], own = 1u << i % LM_MASK_BITS;
        if (!(bits & own)) return;
        i = pair[1] + __popc(bits & (own - 1));
    }
    float *entry = nullptr;
    if (index >= 0) {
        pack_coords at = job.shape.coords(index);
        entry = job.dense[at.row] + at.col;
    }
    if (GATHERS)
        job.values[i] = fmaf(job.factor, job.factor == 0 ? 0 : job.values[i], entry ? *entry : 0);
    else if (entry)
        *entry = fmaf(job.factor, job.values[i], *entry);
}

template <bool GATHERS> static void run_jobs(lm_device *device, const lm_sparse_job *jobs, int64_t count) {
    auto add = [&](job_list<sparse_job> &list, int64_t i) {
        const lm_sparse_job &given = jobs[i];
        int64_t threads = given.is_bit_mask ? given.dense.rows * given.dense.cols : given.indices.cols;
        sparse_job &job = list.add(lm_ceil_div(threads, THREADS));
        job = {job.first_block,
               matrix_of<float>(given.dense),
               pack_grid(given.dense, 1),
               vector_of<float>(given.values),
               vector_of<int32_t>(given.indices),
               threads,
               given.factor,
               given.is_bit_mask};
    };
    launch_jobs<sparse_job>(device, count, add, [&](const job_table<sparse_job> &table) {
        launch(device, GATHERS ? "gather" : "scatter_add", sparse_kernel<GATHERS>, {grid_size(table.blocks), THREADS},
               table);
    });
}

void lm_cuda_install_sparse(lm_device *device) {
    device->gather = run_jobs<true>;
    device->scatter_add = run_jobs<false>;
}
