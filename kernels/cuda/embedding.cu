/* The embedding's backward pass uses no atomics and no sort. A warp owns some columns of every token id in one residue
 * class, scans the batch for those tokens, and adds their rows in the batch's order. */
#include "kernels/cuda/packs.cuh"

constexpr int THREADS = 256, WARPS = THREADS / WARP;
constexpr int MOST_CLASSES = 1024, ROWS_A_CLASS = 16;
constexpr int IN_FLIGHT = 8; /* A lane starts this many loads before it uses one. */

template <class T>
static __global__ void __launch_bounds__(THREADS)
    embed_kernel(matrix<T> y, matrix<T> table, const int32_t *tokens, pack_grid shape) {
    pack_coords at = shape.coords((int64_t)blockIdx.x * THREADS + threadIdx.x);
    if (at.row < shape.rows) store(y[at.row] + at.col, load(table[tokens[at.row]] + at.col, at.left), at.left);
}

static void embed(lm_device *device, lm_tensor y, lm_tensor table, lm_tensor tokens) {
    with_compute_type(y.dtype, [&](auto zero) {
        using T = decltype(zero);
        pack_grid shape(y);
        launch(device, "embed", embed_kernel<T>, shape.one_a_thread(THREADS), matrix_of<T>(y), matrix_of<T>(table),
               vector_of<int32_t>(tokens), shape);
    });
}

/* This is a lane's pack of one row of d_table. It stays in registers while the token repeats, as a frequent one
 * does. */
struct running_sum {
    matrix<float> d_table;
    int64_t col, left;
    int32_t token;
    pack<float> sum;

    __device__ __forceinline__ void put_back() const {
        if (token >= 0) store(d_table[token] + col, sum, left);
    }

    template <class T> __device__ __forceinline__ void add(int32_t to_token, const pack<T> &values) {
        if (to_token != token) {
            put_back();
            token = to_token;
            sum = load(d_table[token] + col, left);
        }
#pragma unroll
        for (int k = 0; k < PACK; k++)
            sum.values[k] += values[k];
    }
};

struct match {
    int32_t row, token;
};

template <class T>
static __device__ __forceinline__ void add_matches(running_sum &sum, matrix<T> d_y, const match *matches, int count) {
    for (int first = 0; first < count && sum.left > 0; first += IN_FLIGHT) {
        pack<T> values[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            values[i] = load(d_y[matches[min(first + i, count - 1)].row] + sum.col, sum.left);
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            if (first + i < count) sum.add(matches[first + i].token, values[i]);
    }
}

/* blockIdx.x counts runs of WARP packs in a row, and blockIdx.y runs of WARPS classes. */
template <class T>
static __global__ void __launch_bounds__(THREADS)
    embed_backward_kernel(matrix<float> d_table, matrix<T> d_y, const int32_t *tokens, int64_t rows, int64_t cols) {
    __shared__ match queues[WARPS][(IN_FLIGHT + 1) * WARP];
    int lane = (int)threadIdx.x % WARP, warp = (int)threadIdx.x / WARP, queued = 0;
    int own_class = (int)blockIdx.y * WARPS + warp, class_mask = (int)gridDim.y * WARPS - 1;
    int64_t col = ((int64_t)blockIdx.x * WARP + lane) * PACK;
    running_sum sum = {d_table, col, cols - col, -1, {}};
    match *queue = queues[warp];

    for (int64_t first = lane; first - lane < rows; first += (int64_t)IN_FLIGHT * WARP) {
        int32_t seen[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            seen[i] = first + (int64_t)i * WARP < rows ? tokens[first + (int64_t)i * WARP] : -1;
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            bool mine = seen[i] >= 0 && (seen[i] & class_mask) == own_class;
            unsigned found = __ballot_sync(ALL_LANES, mine);
            if (mine) queue[queued + __popc(found & ((1u << lane) - 1))] = {(int32_t)first + i * WARP, seen[i]};
            queued += __popc(found);
        }
        if (queued < WARP && first - lane + (int64_t)IN_FLIGHT * WARP < rows) continue;
        __syncwarp();
        add_matches(sum, d_y, queue, queued);
        __syncwarp();
        queued = 0;
    }
    sum.put_back();
}

static void embed_backward(lm_device *device, lm_tensor d_table, lm_tensor d_y, lm_tensor tokens) {
    assert(d_y.rows <= INT32_MAX);
    unsigned classes = WARPS; /* This is a power of two, and the sums do not depend on it. */
    while (classes < MOST_CLASSES && (int64_t)classes * ROWS_A_CLASS < d_y.rows)
        classes *= 2;
    with_compute_type(d_y.dtype, [&](auto zero) {
        using T = decltype(zero);
        dim3 grid(grid_size(lm_ceil_div(d_y.cols, (int64_t)WARP * PACK)), classes / WARPS);
        launch(device, "embed_backward", embed_backward_kernel<T>, {grid, THREADS}, matrix_of<float>(d_table),
               matrix_of<T>(d_y), vector_of<int32_t>(tokens), d_y.rows, d_y.cols);
    });
}

void lm_cuda_install_embedding(lm_device *device) {
    device->embed = embed;
    device->embed_backward = embed_backward;
}
