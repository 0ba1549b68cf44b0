/* Singular vectors and QR, as kernels/factoring.h describes. A set of vectors is the columns of the solver's matrix.
 * Jobs run one after another. The singular vectors wait for the device twice a job, and QR never does. */
#include "kernels/cuda/packs.cuh"
#include "kernels/cuda/solver.h"

constexpr int THREADS = 256;

/* The solver gets what has not been carved. */
static lm_solver_room rest_of(lm_tensor workspace, lm_carver from, int32_t *info) {
    int64_t bytes = workspace.cols - LM_CARVING_BYTES - from.bytes;
    assert(bytes >= 0);
    return {lm_carve_doubles(&from, 0), bytes / (int64_t)sizeof(double), info};
}

static int64_t svd_bytes(lm_device *device, int64_t rows, int64_t cols, int64_t vectors, int64_t /* jobs */) {
    return lm_cuda_svd_bytes(device, rows, cols, vectors, lm_solver_eigen_work, lm_solver_qr_work);
}

static int64_t qr_bytes(lm_device *device, int64_t rows, int64_t cols) {
    return lm_cuda_qr_bytes(device, rows, cols, lm_solver_qr_work);
}

static __device__ __forceinline__ pack_place own_place(pack_grid shape) {
    return shape.place((int64_t)blockIdx.x * THREADS + threadIdx.x);
}

/* A thread for each element of x. */
template <class Kernel, class... Arguments>
static void launch_over(lm_device *device, Kernel kernel, lm_tensor x, Arguments... arguments) {
    pack_grid shape(x, 1);
    launch(device, "factoring", kernel, shape.one_a_thread(THREADS), matrix_of<float>(x), shape, arguments...);
}

/* Where an element lies in the set of its matrix's rows, or columns. */
static __device__ __forceinline__ int64_t index_in_set(pack_grid shape, pack_place at, bool columns) {
    return columns ? at.col * shape.rows + at.row : at.row * shape.cols + at.col;
}

static __global__ void __launch_bounds__(THREADS)
    widen_kernel(matrix<float> x, pack_grid shape, double *vectors, const double *squares, bool columns) {
    pack_place at = own_place(shape);
    if (at.row < shape.rows) vectors[index_in_set(shape, at, columns)] = isfinite(*squares) ? x[at.row][at.col] : 0;
}

/* `pivots` is optional. */
static __global__ void __launch_bounds__(THREADS)
    narrow_kernel(matrix<float> x, pack_grid shape, const double *vectors, const double *pivots, bool columns) {
    pack_place at = own_place(shape);
    if (at.row >= shape.rows) return;
    float value = lm_saturate(vectors[index_in_set(shape, at, columns)]);
    x[at.row][at.col] = pivots && pivots[columns ? at.col : at.row] < 0 ? -value : value;
}

static __global__ void __launch_bounds__(THREADS) unit_vectors_kernel(matrix<float> x, pack_grid shape) {
    pack_place at = own_place(shape);
    if (at.row < shape.rows) x[at.row][at.col] = at.row == at.col ? 1 : 0;
}

/* A warp finds a vector's first entry of largest magnitude, among the rounded ones that the caller sees. */
static __global__ void __launch_bounds__(WARP) largest_entry_kernel(double *pivots, const double *vectors, int length) {
    const double *vector = vectors + (int64_t)blockIdx.x * length;
    float largest = -1;
    int place = 0;
    for (int64_t i = threadIdx.x; i < length; i += WARP)
        if (float magnitude = fabsf((float)vector[i]); magnitude > largest) {
            largest = magnitude;
            place = (int)i;
        }
    if (warp_max(largest) != largest) place = length - 1;
    for (int distance = WARP / 2; distance > 0; distance /= 2)
        place = min(place, __shfl_xor_sync(ALL_LANES, place, distance));
    if (threadIdx.x == 0) pivots[blockIdx.x] = vector[place];
}

static __global__ void __launch_bounds__(WARP)
    diagonal_kernel(double *pivots, double *least, const double *triangle, int64_t length, int count) {
    double largest = 0;
    for (int i = (int)threadIdx.x; i < count; i += WARP) {
        pivots[i] = triangle[i * length + i];
        largest = fmax(largest, fabs(pivots[i]));
    }
    for (int distance = WARP / 2; distance > 0; distance /= 2)
        largest = fmax(largest, __shfl_xor_sync(ALL_LANES, largest, distance));
    if (threadIdx.x == 0) *least = LM_QR_NEGLIGIBLE * largest;
}

/* Makes the diagonal positive and stores r, which is optional. The triangle's inverse is then triangle^-1 identity,
 * where what is left out is a row and column of the identity in the first, and of zeros in the second. */
static __global__ void __launch_bounds__(THREADS)
    triangle_kernel(matrix<float> r, pack_grid shape, double *triangle, int64_t length, double *identity,
                    const double *pivots, const double *least) {
    pack_place at = own_place(shape);
    if (at.row >= shape.rows) return;
    bool kept = fabs(pivots[at.row]) > *least && fabs(pivots[at.col]) > *least;
    double value = 0, one_on_diagonal = at.row == at.col ? 1 : 0;
    if (at.row <= at.col) {
        double *entry = &triangle[at.col * length + at.row];
        value = pivots[at.row] < 0 ? -*entry : *entry;
        *entry = kept ? value : one_on_diagonal;
    }
    identity[index_in_set(shape, at, true)] = kept ? one_on_diagonal : 0;
    if (r.data) r[at.row][at.col] = lm_saturate(value);
}

static lm_tensor add_up_squares(lm_device *device, const lm_cuda_qr_room &room, lm_tensor x) {
    lm_tensor total = {room.squares, LM_F64, 1, 1, 1};
    device->fill(device, total, 0);
    lm_sum_job job = {total, x, true};
    device->add_sums(device, &job, 1);
    return total;
}

/* Widens the parts of x that go with some entries of the other side's vectors. body(first, count, panel) gets each as
 * an operand of [side, count]. */
template <class Body>
static void for_each_panel(lm_device *device, const lm_cuda_svd_room &room, lm_tensor x, bool left, Body body) {
    for (int64_t first = 0; first < room.other.length; first += LM_CUDA_PANEL) {
        int count = (int)lm_min(LM_CUDA_PANEL, room.other.length - first);
        launch_over(device, widen_kernel, left ? lm_cols(x, first, count) : lm_rows(x, first, count), room.panel,
                    room.other.squares, false);
        body(first, count, lm_solver_operand{room.panel, left ? count : room.side, left});
    }
}

static lm_solver_operand transposed(lm_solver_operand a) {
    return {a.data, a.leading, !a.transposed};
}

static void store_vectors(lm_device *device, lm_tensor out, const double *vectors, double *pivots, bool columns) {
    if (!out.data) return;
    launch(device, "factoring", largest_entry_kernel, {grid_size(columns ? out.cols : out.rows), WARP}, pivots, vectors,
           (int)(columns ? out.rows : out.cols));
    launch_over(device, narrow_kernel, out, vectors, pivots, columns);
}

/* The Gram matrix is scaled to a trace of -1: then the leading vectors have the lowest eigenvalues, and come first. */
static void run_svd_job(lm_device *device, const lm_svd_job *job, lm_tensor workspace) {
    lm_tensor x = job->x;
    lm_carver from = lm_carver_at(workspace, 0);
    lm_cuda_svd_room room = lm_cuda_carve_svd(&from, x.rows, x.cols, lm_svd_count(job));
    const lm_cuda_qr_room &other = room.other;
    lm_solver_room spare = rest_of(workspace, from, other.info);
    bool left = lm_svd_left_first(job);
    lm_tensor out = left ? job->left : job->right, other_out = left ? job->right : job->left;

    double trace = 0;
    device->download(device, &trace, add_up_squares(device, other, x));
    if (!isfinite(trace) || trace == 0) {
        if (out.data) launch_over(device, unit_vectors_kernel, out);
        if (other_out.data) launch_over(device, unit_vectors_kernel, other_out);
        return;
    }
    for_each_panel(device, room, x, left, [&](int64_t first, int count, lm_solver_operand panel) {
        lm_solver_product(device, room.gram, room.side, room.side, room.side, count, panel, transposed(panel),
                          -1 / trace, first > 0 ? 1 : 0);
    });
    lm_solver_lowest_eigenvectors(device, room.gram, room.values, room.side, other.count,
                                  {other.vectors, spare.work + spare.length - other.vectors, other.info});
    store_vectors(device, out, room.gram, other.pivots, left);
    if (!other_out.data) return;

    for_each_panel(device, room, x, left, [&](int64_t first, int count, lm_solver_operand panel) {
        lm_solver_product(device, other.vectors + first, other.length, count, other.count, room.side, transposed(panel),
                          {room.gram, room.side, false}, 1, 0);
    });
    lm_solver_reflect(device, other.vectors, other.tau, other.length, other.count, spare);
    lm_solver_form_q(device, other.vectors, other.tau, other.length, other.count, spare);
    store_vectors(device, other_out, other.vectors, other.pivots, !left);
}

static void singular_vectors(lm_device *device, const lm_svd_job *jobs, int64_t count, lm_tensor workspace) {
    for (int64_t i = 0; i < count && !device->failure; i++)
        run_svd_job(device, &jobs[i], workspace);
}

static void qr(lm_device *device, const lm_qr_job *job, lm_tensor workspace) {
    if (device->failure) return;
    bool columns = !job->transposed;
    int64_t length = columns ? job->x.rows : job->x.cols, count = columns ? job->x.cols : job->x.rows;
    lm_carver from = lm_carver_at(workspace, 0);
    lm_cuda_qr_room room = lm_cuda_carve_qr(&from, length, count);
    double *inverse = lm_carve_doubles(&from, count * count);
    lm_solver_room spare = rest_of(workspace, from, room.info);

    add_up_squares(device, room, job->x);
    launch_over(device, widen_kernel, job->x, room.vectors, room.squares, columns);
    lm_solver_reflect(device, room.vectors, room.tau, room.length, room.count, spare);
    launch(device, "factoring", diagonal_kernel, {1, WARP}, room.pivots, room.least, room.vectors, length, room.count);
    if (job->r.data || job->r_inverse.data)
        launch_over(device, triangle_kernel, {job->r.data, job->r.dtype, count, count, job->r.stride}, room.vectors,
                    length, inverse, room.pivots, room.least);
    if (job->r_inverse.data) {
        lm_solver_divide(device, inverse, room.vectors, room.length, room.count);
        launch_over(device, narrow_kernel, job->r_inverse, inverse, static_cast<const double *>(nullptr), true);
    }
    lm_solver_form_q(device, room.vectors, room.tau, room.length, room.count, spare);
    launch_over(device, narrow_kernel, job->q, room.vectors, room.pivots, columns);
}

void lm_cuda_install_factoring(lm_device *device) {
    device->svd_bytes = svd_bytes;
    device->qr_bytes = qr_bytes;
    device->singular_vectors = singular_vectors;
    device->qr = qr;
}
