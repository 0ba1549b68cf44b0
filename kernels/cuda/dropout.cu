/* These kernels apply dropout to up to three tensors in one launch, with a thread for each pack. */
#include "kernels/cuda/dropout.cuh"
#include "kernels/cuda/packs.cuh"

constexpr int THREADS = 256;

template <class T> struct dropout_jobs {
    struct {
        matrix<T> y, x;
        dropout_mask mask;
        bool add;
    } list[LM_MOST_DROPOUT_JOBS];
    int count;
};

/* A thread takes the same pack of every job, so it sees what the earlier jobs have written there. */
template <class T>
static __global__ void __launch_bounds__(THREADS) dropout_kernel(dropout_jobs<T> jobs, pack_grid shape) {
    pack_coords at = shape.coords((int64_t)blockIdx.x * THREADS + threadIdx.x);
    if (at.row >= shape.rows) return;
#pragma unroll
    for (int i = 0; i < LM_MOST_DROPOUT_JOBS; i++) {
        if (i >= jobs.count) return;
        const auto &[y, x, mask, add] = jobs.list[i];
        T *to = y[at.row] + at.col;
        pack<T> values = load(x[at.row] + at.col, at.left), result = add ? load(to, at.left) : pack<T>{};
        uint64_t row_key = mask.token_index ? mask.key_at(mask.token_index[at.row]) : 0;
#pragma unroll
        for (int k = 0; k < PACK; k++)
            result.set(k, fmaf(values[k], mask.factor(row_key, (uint32_t)at.col + k), result[k]));
        store(to, result, at.left);
    }
}

static void multi_dropout(lm_device *device, const lm_dropout_job *given, int64_t count) {
    assert(count > 0 && count <= LM_MOST_DROPOUT_JOBS);
    with_compute_type(given->y.dtype, [&](auto zero) {
        using T = decltype(zero);
        pack_grid shape(given->y);
        dropout_jobs<T> jobs = {{}, (int)count};
        for (int64_t i = 0; i < count; i++)
            jobs.list[i] = {matrix_of<T>(given[i].y), matrix_of<T>(given[i].x), dropout_mask(given[i].dropout),
                            given[i].add};
        launch(device, "dropout", dropout_kernel<T>, shape.one_a_thread(THREADS), jobs, shape);
    });
}

static void dropout(lm_device *device, lm_tensor y, lm_tensor x, const lm_dropout *d, bool add) {
    lm_dropout_job job = {y, x, *d, add};
    multi_dropout(device, &job, 1);
}

void lm_cuda_install_dropout(lm_device *device) {
    device->dropout = dropout;
    device->multi_dropout = multi_dropout;
}
