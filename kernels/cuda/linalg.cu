/* cuSOLVER computes the SVD, eigh and QR, as kernels/linalg.h describes. A set of vectors is the columns of the
 * solver's matrix. Jobs run one after another, and nothing here waits for the device: kernels scale the matrix, test
 * whether it is zero or not finite, and record a solver that did not converge. All of it is in fp64, since the SVD
 * takes the eigenvectors of the shorter side's Gram matrix, which squares the condition number. */
#include "kernels/cuda/packs.cuh"
#include "kernels/cuda/solver.h"

constexpr int THREADS = 256;

/* The solver gets the part of the workspace that has not been carved. */
static lm_solver_workspace rest_of(lm_tensor workspace, lm_carver from, int32_t *info) {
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

static int64_t eigh_bytes(lm_device *device, int64_t side, int64_t /* jobs */) {
    return lm_cuda_eigh_bytes(device, side, lm_solver_eigen_work);
}

static __device__ __forceinline__ pack_coords own_coords(pack_grid shape) {
    return shape.coords((int64_t)blockIdx.x * THREADS + threadIdx.x);
}

/* This launches a thread for each element of x. */
template <class Kernel, class... Arguments>
static void launch_over(lm_device *device, Kernel kernel, lm_tensor x, Arguments... arguments) {
    pack_grid shape(x, 1);
    launch(device, "linalg", kernel, shape.one_a_thread(THREADS), matrix_of<float>(x), shape, arguments...);
}

/* This returns an element's index in the set of its matrix's rows, or of its columns. */
static __device__ __forceinline__ int64_t index_in_set(pack_grid shape, pack_coords at, bool columns) {
    return columns ? at.col * shape.rows + at.row : at.row * shape.cols + at.col;
}

/* A matrix counts as zeros unless its sum of squares passes this test. */
static __device__ __forceinline__ bool is_finite_and_nonzero(double squares) {
    return isfinite(squares) && squares > 0;
}

/* This writes x in fp64, or x * norm / sqrt(*squares) if `norm` is not 0. */
static __global__ void __launch_bounds__(THREADS)
    widen_kernel(matrix<float> x, pack_grid shape, double *vectors, const double *squares, double norm, bool columns) {
    pack_coords at = own_coords(shape);
    if (at.row >= shape.rows) return;
    double value = 0;
    if (is_finite_and_nonzero(*squares)) value = x[at.row][at.col] * (norm != 0 ? norm / sqrt(*squares) : 1);
    vectors[index_in_set(shape, at, columns)] = value;
}

/* `out` may be x. */
static __global__ void __launch_bounds__(THREADS)
    lower_triangle_kernel(matrix<float> out, pack_grid shape, matrix<float> x) {
    pack_coords at = own_coords(shape);
    if (at.row < shape.rows) out[at.row][at.col] = at.col <= at.row ? x[at.row][at.col] : 0;
}

/* `pivots` is optional. */
static __global__ void __launch_bounds__(THREADS)
    narrow_kernel(matrix<float> x, pack_grid shape, const double *vectors, const double *pivots, bool columns) {
    pack_coords at = own_coords(shape);
    if (at.row >= shape.rows) return;
    float value = lm_saturate(vectors[index_in_set(shape, at, columns)]);
    x[at.row][at.col] = pivots && pivots[columns ? at.col : at.row] < 0 ? -value : value;
}

/* The eigenvectors[count, side] become unit vectors if x counts as zeros, whatever the solver made of that. They also
 * do if the solver failed, so that the work which is queued until the host learns of it reads no garbage. */
static __global__ void __launch_bounds__(THREADS)
    check_eigenvectors_kernel(double *eigenvectors, pack_grid shape, lm_solver_failure *failure, const double *squares,
                              const int32_t *info) {
    pack_coords at = own_coords(shape);
    bool zeros = !is_finite_and_nonzero(*squares);
    if (at.row >= shape.rows || (!zeros && *info == 0)) return;
    eigenvectors[index_in_set(shape, at, false)] = at.row == at.col ? 1 : 0;
    if (!zeros && at.row == 0 && at.col == 0 && failure->info == 0) {
        failure->info = *info;
        failure->side = (int32_t)shape.cols;
    }
}

/* The solver had -x / sqrt(*squares), so x's eigenvalues are its `values` times -sqrt(*squares). */
static __global__ void __launch_bounds__(THREADS)
    eigenvalues_kernel(matrix<float> out, pack_grid shape, const double *values, const double *squares,
                       const int32_t *info) {
    pack_coords at = own_coords(shape);
    if (at.row >= shape.rows) return;
    bool solved = is_finite_and_nonzero(*squares) && *info == 0;
    out[0][at.col] = solved ? lm_saturate(-values[at.col] * sqrt(*squares)) : 0;
}

/* A warp finds a vector's first entry of largest magnitude, among the rounded ones that the caller sees. */
static __global__ void __launch_bounds__(WARP) largest_entry_kernel(double *pivots, const double *vectors, int length) {
    const double *vector = vectors + (int64_t)blockIdx.x * length;
    float largest = -1;
    int argmax = 0;
    for (int64_t i = threadIdx.x; i < length; i += WARP)
        if (float magnitude = fabsf((float)vector[i]); magnitude > largest) {
            largest = magnitude;
            argmax = (int)i;
        }
    if (warp_max(largest) != largest) argmax = length - 1;
    for (int distance = WARP / 2; distance > 0; distance /= 2)
        argmax = min(argmax, __shfl_xor_sync(ALL_LANES, argmax, distance));
    if (threadIdx.x == 0) pivots[blockIdx.x] = vector[argmax];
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

/* This makes the diagonal positive and stores r, which is optional. The inverse is then triangle^-1 identity. A
 * negligible pivot's row and column are those of the identity matrix in `triangle`, and zeros in `identity`. */
static __global__ void __launch_bounds__(THREADS)
    triangle_kernel(matrix<float> r, pack_grid shape, double *triangle, int64_t length, double *identity,
                    const double *pivots, const double *least) {
    pack_coords at = own_coords(shape);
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

/* This sets the double at `sum` to the sum of the squares of x. */
static void add_up_squares(lm_device *device, void *sum, lm_tensor x) {
    lm_tensor total = {sum, LM_F64, 1, 1, 1};
    device->fill(device, total, 0);
    lm_sum_job job = {total, x, true};
    device->add_sums(device, &job, 1);
}

/* This widens x a panel at a time, scaled to a Frobenius norm of 1. body(first, count, panel) gets the operand [side,
 * count] that goes with `count` entries of the other side's vectors. */
template <class Body>
static void for_each_panel(lm_device *device, const lm_cuda_svd_workspace &w, lm_tensor x, bool left, Body body) {
    for (int64_t first = 0; first < w.other.length; first += LM_CUDA_PANEL) {
        int count = (int)lm_min(LM_CUDA_PANEL, w.other.length - first);
        launch_over(device, widen_kernel, left ? lm_cols(x, first, count) : lm_rows(x, first, count), w.panel,
                    w.other.squares, 1.0, false);
        body(first, count, lm_solver_operand{w.panel, left ? count : w.side, left});
    }
}

static lm_solver_operand transposed(lm_solver_operand a) {
    return {a.data, a.leading, !a.transposed};
}

static void store_vectors(lm_device *device, lm_tensor out, const double *vectors, double *pivots, bool columns) {
    if (!out.data) return;
    launch(device, "linalg", largest_entry_kernel, {grid_size(columns ? out.cols : out.rows), WARP}, pivots, vectors,
           (int)(columns ? out.rows : out.cols));
    launch_over(device, narrow_kernel, out, vectors, pivots, columns);
}

/* The first `count` columns of a[side, side] become the eigenvectors of its lowest eigenvalues. *squares belongs to the
 * x that `a` was made from. */
static void find_eigenvectors(lm_device *device, double *a, double *values, int side, int count, const double *squares,
                              lm_solver_workspace w) {
    lm_solver_eigh(device, a, values, side, w);
    pack_grid shape({a, LM_F64, count, side, side}, 1);
    launch(device, "linalg", check_eigenvectors_kernel, shape.one_a_thread(THREADS), a, shape,
           lm_solver_failure_on_device(device), squares, w.info);
}

/* The Gram matrix is scaled to a trace of -1: then the leading vectors have the lowest eigenvalues, and come first.
 * If x counts as zeros, so do its images, and Householder QR makes unit vectors of those. */
static void run_svd_job(lm_device *device, const lm_svd_job *job, lm_tensor workspace) {
    lm_tensor x = job->x;
    lm_carver from = lm_carver_at(workspace, 0);
    lm_cuda_svd_workspace w = lm_cuda_carve_svd(&from, x.rows, x.cols, lm_svd_count(job));
    const lm_cuda_qr_workspace &other = w.other;
    lm_solver_workspace spare = rest_of(workspace, from, other.info);
    bool left = lm_svd_left_first(job);
    lm_tensor out = left ? job->left : job->right, other_out = left ? job->right : job->left;

    add_up_squares(device, other.squares, x);
    for_each_panel(device, w, x, left, [&](int64_t first, int count, lm_solver_operand panel) {
        lm_solver_gemm(device, w.gram, w.side, w.side, w.side, count, panel, transposed(panel), -1, first > 0 ? 1 : 0);
    });
    find_eigenvectors(device, w.gram, w.values, w.side, other.count, other.squares,
                      {other.vectors, spare.work + spare.length - other.vectors, other.info});
    store_vectors(device, out, w.gram, other.pivots, left);
    if (!other_out.data) return;

    for_each_panel(device, w, x, left, [&](int64_t first, int count, lm_solver_operand panel) {
        lm_solver_gemm(device, other.vectors + first, other.length, count, other.count, w.side, transposed(panel),
                       {w.gram, w.side, false}, 1, 0);
    });
    lm_solver_geqrf(device, other.vectors, other.tau, other.length, other.count, spare);
    lm_solver_orgqr(device, other.vectors, other.tau, other.length, other.count, spare);
    store_vectors(device, other_out, other.vectors, other.pivots, !left);
}

static void singular_vectors(lm_device *device, const lm_svd_job *jobs, int64_t count, lm_tensor workspace) {
    for (int64_t i = 0; i < count && !device->failure; i++)
        run_svd_job(device, &jobs[i], workspace);
    if (count > 0) lm_solver_queue_failure_copy(device);
}

/* The solver gets -x, so that its ascending eigenvalues are x's descending ones. The output holds x's lower triangle
 * until then, because the sum of squares must leave out the upper one. */
static void run_eigh_job(lm_device *device, const lm_eigh_job *job, lm_tensor workspace) {
    int side = (int)lm_eigh_side(job);
    lm_carver from = lm_carver_at(workspace, 0);
    lm_cuda_eigh_workspace w = lm_cuda_carve_eigh(&from, side);
    launch_over(device, lower_triangle_kernel, job->vectors, matrix_of<float>(job->x));
    add_up_squares(device, w.squares, job->vectors);
    launch_over(device, widen_kernel, job->vectors, w.matrix, w.squares, -1.0, true);
    find_eigenvectors(device, w.matrix, w.values, side, side, w.squares, rest_of(workspace, from, w.info));
    store_vectors(device, job->vectors, w.matrix, w.pivots, true);
    if (job->values.data) launch_over(device, eigenvalues_kernel, job->values, w.values, w.squares, w.info);
}

static void eigh(lm_device *device, const lm_eigh_job *jobs, int64_t count, lm_tensor workspace) {
    for (int64_t i = 0; i < count && !device->failure; i++)
        run_eigh_job(device, &jobs[i], workspace);
    if (count > 0) lm_solver_queue_failure_copy(device);
}

static void qr(lm_device *device, const lm_qr_job *job, lm_tensor workspace) {
    if (device->failure) return;
    bool columns = !job->transposed;
    int64_t length = columns ? job->x.rows : job->x.cols, count = columns ? job->x.cols : job->x.rows;
    lm_carver from = lm_carver_at(workspace, 0);
    lm_cuda_qr_workspace w = lm_cuda_carve_qr(&from, length, count);
    double *inverse = lm_carve_doubles(&from, count * count);
    lm_solver_workspace spare = rest_of(workspace, from, w.info);

    add_up_squares(device, w.squares, job->x);
    launch_over(device, widen_kernel, job->x, w.vectors, w.squares, 0.0, columns);
    lm_solver_geqrf(device, w.vectors, w.tau, w.length, w.count, spare);
    launch(device, "linalg", diagonal_kernel, {1, WARP}, w.pivots, w.least, w.vectors, length, w.count);
    if (job->r.data || job->r_inverse.data)
        launch_over(device, triangle_kernel, {job->r.data, job->r.dtype, count, count, job->r.stride}, w.vectors,
                    length, inverse, w.pivots, w.least);
    if (job->r_inverse.data) {
        lm_solver_trsm(device, inverse, w.vectors, w.length, w.count);
        launch_over(device, narrow_kernel, job->r_inverse, inverse, static_cast<const double *>(nullptr), true);
    }
    lm_solver_orgqr(device, w.vectors, w.tau, w.length, w.count, spare);
    launch_over(device, narrow_kernel, job->q, w.vectors, w.pivots, columns);
}

void lm_cuda_install_linalg(lm_device *device) {
    device->svd_bytes = svd_bytes;
    device->qr_bytes = qr_bytes;
    device->eigh_bytes = eigh_bytes;
    device->singular_vectors = singular_vectors;
    device->eigh = eigh;
    device->qr = qr;
}
