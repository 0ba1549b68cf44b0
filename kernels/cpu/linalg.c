/* LAPACK computes the SVD, eigh and QR, as kernels/linalg.h describes. A set of vectors is the columns of LAPACK's
 * matrix, and the rows of CBLAS's. */
#include "kernels/cpu/internal.h"

#include <cblas.h>
#include <lapacke.h>
#include <limits.h>

#include "kernels/linalg.h"

enum {
    PANEL = 128,       /* This many rows or columns of x are widened at a time. */
    LAPACK_BLOCK = 64, /* LAPACK applies at most this many Householder reflectors at once. */
};

/* LAPACK chooses its blocks by the length of `work`, so that follows from the shape alone. */
typedef struct {
    double *tau, *work;
    int work_length;
} reflector_workspace;

static reflector_workspace carve_reflectors(lm_carver *from, int64_t reflectors) {
    int64_t length = (reflectors + LAPACK_BLOCK + 1) * LAPACK_BLOCK;
    assert(length <= INT_MAX);
    reflector_workspace w = {.tau = lm_carve(from, reflectors, sizeof(double)), .work_length = (int)length};
    w.work = lm_carve(from, length, sizeof(double));
    return w;
}

typedef struct {
    int side, other_side, count;
    double *gram, *panel, *vectors, *other_vectors;
    double *diagonal, *off_diagonal, *gram_tau; /* These hold the Gram matrix in tridiagonal form. */
    double *values, *pivots;
    lapack_int *blocks, *failures, *integer_work;
    reflector_workspace reflectors;
} svd_workspace;

static svd_workspace carve_svd(lm_carver *from, int64_t rows, int64_t cols, int64_t vectors) {
    int64_t side = lm_min(rows, cols), other_side = lm_max(rows, cols), count = lm_min(vectors, side);
    assert(other_side <= INT_MAX);
    svd_workspace w = {(int)side, (int)other_side, (int)count};
    w.gram = lm_carve(from, side * side, sizeof(double));
    w.panel = lm_carve(from, side * lm_min(PANEL, other_side), sizeof(double));
    w.vectors = lm_carve(from, count * side, sizeof(double));
    w.other_vectors = lm_carve(from, count * other_side, sizeof(double));
    w.diagonal = lm_carve(from, side, sizeof(double));
    w.off_diagonal = lm_carve(from, side, sizeof(double));
    w.gram_tau = lm_carve(from, side, sizeof(double));
    w.values = lm_carve(from, side, sizeof(double));
    w.pivots = lm_carve(from, count, sizeof(double));
    w.blocks = lm_carve(from, side, sizeof(lapack_int));
    w.failures = lm_carve(from, count, sizeof(lapack_int));
    w.integer_work = lm_carve(from, side, sizeof(lapack_int));
    w.reflectors = carve_reflectors(from, side);
    return w;
}

typedef struct {
    double *vectors, *pivots;
    reflector_workspace reflectors;
} qr_workspace;

static qr_workspace carve_qr(lm_carver *from, int64_t length, int64_t count) {
    assert(count <= length && length <= INT_MAX);
    qr_workspace w = {.vectors = lm_carve(from, count * length, sizeof(double))};
    w.pivots = lm_carve(from, count, sizeof(double));
    w.reflectors = carve_reflectors(from, count);
    return w;
}

static int64_t svd_job_bytes(int64_t rows, int64_t cols, int64_t vectors) {
    lm_carver counter = {0};
    carve_svd(&counter, rows, cols, vectors);
    return counter.bytes;
}

/* Each job runs on one thread, so the workspace has `bytes` for each job that can run at once. */
static int64_t bytes_for_jobs(const lm_device *device, int64_t jobs, int64_t bytes) {
    const lm_cpu *cpu = device->state;
    return LM_CARVING_BYTES + lm_max(1, lm_min(jobs, cpu->threads)) * bytes;
}

/* This returns how many jobs of `bytes` each can run at once in this workspace. */
static int threads_for_jobs(const lm_device *device, int64_t jobs, int64_t bytes, lm_tensor workspace) {
    const lm_cpu *cpu = device->state;
    int threads = (int)lm_min(lm_min(cpu->threads, jobs), (workspace.cols - LM_CARVING_BYTES) / bytes);
    assert(threads > 0);
    return threads;
}

static int64_t svd_bytes(lm_device *device, int64_t rows, int64_t cols, int64_t vectors, int64_t jobs) {
    return bytes_for_jobs(device, jobs, svd_job_bytes(rows, cols, vectors));
}

static int64_t qr_bytes(lm_device *device, int64_t rows, int64_t cols) {
    (void)device;
    lm_carver counter = {0};
    carve_qr(&counter, lm_max(rows, cols), lm_min(rows, cols));
    return LM_CARVING_BYTES + counter.bytes;
}

/* This copies the rows of x, or its columns, into a set of fp64 vectors. */
static void widen(double *vectors, lm_tensor x, bool columns) {
    int64_t row_step = columns ? 1 : x.cols, col_step = columns ? x.rows : 1;
    for (int64_t r = 0; r < x.rows; r++) {
        const float *row = floats(x, r);
        for (int64_t c = 0; c < x.cols; c++)
            vectors[r * row_step + c * col_step] = row[c];
    }
}

/* This copies a set of vectors into the rows or the columns of x, each with the sign of its pivot. */
static void narrow(lm_tensor x, const double *vectors, const double *pivots, bool columns) {
    int64_t row_step = columns ? 1 : x.cols, col_step = columns ? x.rows : 1;
    for (int64_t r = 0; r < x.rows; r++) {
        float *row = floats(x, r);
        for (int64_t c = 0; c < x.cols; c++) {
            float value = (float)vectors[r * row_step + c * col_step];
            row[c] = pivots[columns ? c : r] < 0 ? -value : value;
        }
    }
}

/* Householder QR leaves r in the upper triangle, the reflectors below it, and r's diagonal in `pivots`. */
static void reflect(double *vectors, double *pivots, int length, int count, reflector_workspace w) {
    LAPACKE_dgeqrf_work(LAPACK_COL_MAJOR, length, count, vectors, length, w.tau, w.work, w.work_length);
    cblas_dcopy(count, vectors, length + 1, pivots, 1);
}

static void form_q(double *vectors, int length, int count, reflector_workspace w) {
    LAPACKE_dorgqr_work(LAPACK_COL_MAJOR, length, count, count, vectors, length, w.tau, w.work, w.work_length);
}

/* This widens the panel of x that goes with entries `first` and on of the other side's vectors, and returns its
 * size. */
static int widen_panel(const svd_workspace *w, lm_tensor x, bool left, int first) {
    int count = (int)lm_min(PANEL, w->other_side - first);
    widen(w->panel, left ? lm_cols(x, first, count) : lm_rows(x, first, count), false);
    return count;
}

/* This forms LAPACK's lower triangle of x x^T or x^T x, scaled to a trace of -1: then the leading vectors have the
 * lowest eigenvalues and are found first. It returns false if x is zero or not finite. */
static bool form_gram(const svd_workspace *w, lm_tensor x, bool left) {
    int side = w->side;
    for (int first = 0; first < w->other_side; first += PANEL) {
        int count = widen_panel(w, x, left, first);
        cblas_dsyrk(CblasRowMajor, CblasUpper, left ? CblasNoTrans : CblasTrans, side, count, 1, w->panel,
                    left ? count : side, first > 0, w->gram, side);
    }
    double trace = 0;
    for (int64_t i = 0; i < side; i++)
        trace += w->gram[i * side + i];
    if (!isnormal(trace)) return false;
    for (int64_t i = 0; i < side; i++)
        cblas_dscal(side - (int)i, -1 / trace, w->gram + i * side + i, 1);
    return true;
}

static double away_from_zero(double pivot) {
    const double least = DBL_EPSILON * DBL_EPSILON;
    return fabs(pivot) < least ? least : pivot;
}

/* The tridiagonal matrix less `value` is eliminated from the top and from the bottom. The eigenvector is large where
 * the two meet with the least left over, and follows outwards from there. */
static void twisted_eigenvector(const svd_workspace *w, double *vector, double value) {
    const double *diagonal = w->diagonal, *off = w->off_diagonal;
    int last = w->side - 1, twist = 0;
    double *down = w->reflectors.work, *up = down + w->side, least = INFINITY;
    down[0] = away_from_zero(diagonal[0] - value);
    up[last] = away_from_zero(diagonal[last] - value);
    for (int i = 1, j = last - 1; i <= last; i++, j--) {
        down[i] = away_from_zero(diagonal[i] - value - off[i - 1] * off[i - 1] / down[i - 1]);
        up[j] = away_from_zero(diagonal[j] - value - off[j] * off[j] / up[j + 1]);
    }
    for (int i = 0; i <= last; i++) {
        double left_over = fabs(down[i] + up[i] - (diagonal[i] - value));
        if (left_over < least) least = left_over, twist = i;
    }
    vector[twist] = 1;
    for (int i = twist - 1; i >= 0; i--)
        vector[i] = -off[i] / down[i] * vector[i + 1];
    for (int i = twist + 1; i <= last; i++)
        vector[i] = -off[i - 1] / up[i] * vector[i - 1];
    double scale = 1 / cblas_dnrm2(w->side, vector, 1);
    for (int i = 0; i <= last; i++)
        vector[i] = fabs(vector[i]) < 1e-100 ? 0 : scale * vector[i]; /* Multiplying subnormal numbers is slow. */
}

/* Cholesky QR is exact enough for unit vectors that are nearly orthogonal already. This returns false if they are
 * not. */
static bool make_orthonormal(const svd_workspace *w) {
    int side = w->side, count = w->count;
    double *factor = w->other_vectors;
    cblas_dsyrk(CblasColMajor, CblasUpper, CblasTrans, count, side, 1, w->vectors, side, 0, factor, count);
    if (LAPACKE_dpotrf_work(LAPACK_COL_MAJOR, 'U', count, factor, count)) return false;
    for (int64_t i = 0; i < count; i++)
        if (!(factor[i * count + i] > 0.99)) return false;
    cblas_dtrsm(CblasColMajor, CblasRight, CblasUpper, CblasNoTrans, CblasNonUnit, side, count, 1, factor, count,
                w->vectors, side);
    return true;
}

/* Twisted factorization is the fastest way, but gives eigenvalues that are equal up to rounding the same vector. */
static bool by_twisting(const svd_workspace *w) {
    for (int64_t i = 0; i < w->count; i++)
        twisted_eigenvector(w, w->vectors + i * w->side, w->values[i]);
    return make_orthonormal(w);
}

static bool by_inverse_iteration(const svd_workspace *w) {
    lapack_int block_end = w->side;
    for (int i = 0; i < w->count; i++)
        w->blocks[i] = 1;
    return !LAPACKE_dstein_work(LAPACK_COL_MAJOR, w->side, w->diagonal, w->off_diagonal, w->count, w->values, w->blocks,
                                &block_end, w->vectors, w->side, w->reflectors.work, w->integer_work, w->failures) &&
           make_orthonormal(w);
}

static bool find_eigenvalues(const svd_workspace *w) {
    cblas_dcopy(w->side, w->diagonal, 1, w->values, 1);
    cblas_dcopy(w->side - 1, w->off_diagonal, 1, w->reflectors.work, 1);
    return !LAPACKE_dsterf_work(w->side, w->values, w->reflectors.work);
}

/* QR iteration finds all eigenvectors, and is several times slower. It only applies rotations, so its vectors are
 * always orthonormal. */
static void by_qr_iteration(const svd_workspace *w) {
    int side = w->side;
    double *work = w->reflectors.work;
    LAPACKE_dorgtr_work(LAPACK_COL_MAJOR, 'L', side, w->gram, side, w->gram_tau, work, w->reflectors.work_length);
    LAPACKE_dsteqr_work(LAPACK_COL_MAJOR, 'V', side, w->diagonal, w->off_diagonal, w->gram, side, work);
    memcpy(w->vectors, w->gram, (size_t)w->count * (size_t)side * sizeof(double));
}

static void find_eigenvectors(const svd_workspace *w) {
    LAPACKE_dsytrd_work(LAPACK_COL_MAJOR, 'L', w->side, w->gram, w->side, w->diagonal, w->off_diagonal, w->gram_tau,
                        w->reflectors.work, w->reflectors.work_length);
    if (find_eigenvalues(w) && (by_twisting(w) || by_inverse_iteration(w)))
        LAPACKE_dormtr_work(LAPACK_COL_MAJOR, 'L', 'L', 'N', w->side, w->count, w->gram, w->side, w->gram_tau,
                            w->vectors, w->side, w->reflectors.work, w->reflectors.work_length);
    else
        by_qr_iteration(w);
}

static void find_other_vectors(const svd_workspace *w, lm_tensor x, bool left) {
    for (int first = 0; first < w->other_side; first += PANEL) {
        int count = widen_panel(w, x, left, first);
        cblas_dgemm(CblasRowMajor, CblasNoTrans, left ? CblasNoTrans : CblasTrans, w->count, count, w->side, 1,
                    w->vectors, w->side, w->panel, left ? count : w->side, 0, w->other_vectors + first, w->other_side);
    }
    reflect(w->other_vectors, w->pivots, w->other_side, w->count, w->reflectors);
    form_q(w->other_vectors, w->other_side, w->count, w->reflectors);
}

static void set_unit_vectors(lm_tensor out) {
    if (!out.data) return;
    set_to_zero(out);
    for (int64_t i = 0; i < lm_min(out.rows, out.cols); i++)
        floats(out, i)[i] = 1;
}

/* The largest entry is chosen among the rounded ones, since those are what the caller sees. */
static void store_vectors(lm_tensor out, const double *vectors, double *pivots, bool columns) {
    int64_t count = columns ? out.cols : out.rows, length = columns ? out.rows : out.cols;
    for (int64_t i = 0; i < count; i++) {
        float largest = 0;
        for (int64_t j = 0; j < length; j++) {
            float value = (float)vectors[i * length + j];
            if (fabsf(value) > fabsf(largest)) largest = value;
        }
        pivots[i] = largest;
    }
    narrow(out, vectors, pivots, columns);
}

static void run_svd_job(const lm_svd_job *job, lm_carver from) {
    assert(from.start);
    lm_tensor x = job->x;
    svd_workspace w = carve_svd(&from, x.rows, x.cols, lm_svd_count(job));
    bool left = lm_svd_left_first(job);
    if (!form_gram(&w, x, left)) {
        set_unit_vectors(job->left);
        set_unit_vectors(job->right);
        return;
    }
    find_eigenvectors(&w);
    lm_tensor out = left ? job->left : job->right, other_out = left ? job->right : job->left;
    if (out.data) store_vectors(out, w.vectors, w.pivots, left);
    if (!other_out.data) return;
    find_other_vectors(&w, x, left);
    store_vectors(other_out, w.other_vectors, w.pivots, !left);
}

static void singular_vectors(lm_device *device, const lm_svd_job *jobs, int64_t count, lm_tensor workspace) {
    if (count == 0) return;
    int64_t bytes = LM_CARVING_BYTES;
    for (int64_t i = 0; i < count; i++)
        bytes = lm_max(bytes, svd_job_bytes(jobs[i].x.rows, jobs[i].x.cols, lm_svd_count(&jobs[i])));
#pragma omp parallel for num_threads(threads_for_jobs(device, count, bytes, workspace)) schedule(dynamic)
    for (int64_t i = 0; i < count; i++)
        run_svd_job(&jobs[i], lm_carver_at(workspace, omp_get_thread_num() * bytes));
}

/* The lengths are what dsyevd requires, and enough more for it to apply its reflectors in blocks. */
typedef struct {
    double *matrix; /* [side, side]; the eigenvectors replace it */
    double *values, *pivots, *work;
    lapack_int *integer_work;
    int64_t work_length, integer_length;
} eigh_workspace;

static eigh_workspace carve_eigh(lm_carver *from, int64_t side) {
    eigh_workspace w = {.work_length = 1 + 6 * side + 2 * side * side + (side + LAPACK_BLOCK + 1) * LAPACK_BLOCK,
                        .integer_length = 3 + 5 * side};
    w.matrix = lm_carve(from, side * side, sizeof(double));
    w.values = lm_carve(from, side, sizeof(double));
    w.pivots = lm_carve(from, side, sizeof(double));
    w.work = lm_carve(from, w.work_length, sizeof(double));
    w.integer_work = lm_carve(from, w.integer_length, sizeof(lapack_int));
    return w;
}

static int64_t eigh_job_bytes(int64_t side) {
    lm_carver counter = {0};
    carve_eigh(&counter, side);
    return counter.bytes;
}

static int64_t eigh_bytes(lm_device *device, int64_t side, int64_t jobs) {
    return bytes_for_jobs(device, jobs, eigh_job_bytes(side));
}

/* This writes the lower triangle of -x in column-major order: LAPACK's ascending eigenvalues are then x's descending
 * ones. It returns false if that triangle is zero or not finite. */
static bool widen_negated_triangle(double *matrix, lm_tensor x) {
    double squares = 0;
    for (int64_t r = 0; r < x.rows; r++)
        for (int64_t c = 0; c <= r; c++) {
            double value = floats(x, r)[c];
            matrix[c * x.rows + r] = -value;
            squares += value * value;
        }
    return isnormal(squares);
}

/* All eigenvectors are wanted, and a rank-deficient x has many equal eigenvalues, so divide and conquer serves better
 * than find_eigenvectors. Should it not converge, QR iteration gives orthonormal vectors whatever happens. */
static void run_eigh_job(const lm_eigh_job *job, lm_carver from) {
    eigh_workspace w = carve_eigh(&from, lm_eigh_side(job));
    assert(from.start && w.work_length <= INT_MAX);
    int side = (int)job->x.rows;
    if (!widen_negated_triangle(w.matrix, job->x)) {
        set_unit_vectors(job->vectors);
        if (job->values.data) set_to_zero(job->values);
        return;
    }
    if (LAPACKE_dsyevd_work(LAPACK_COL_MAJOR, 'V', 'L', side, w.matrix, side, w.values, w.work, (int)w.work_length,
                            w.integer_work, (int)w.integer_length)) {
        widen_negated_triangle(w.matrix, job->x);
        LAPACKE_dsyev_work(LAPACK_COL_MAJOR, 'V', 'L', side, w.matrix, side, w.values, w.work, (int)w.work_length);
    }
    store_vectors(job->vectors, w.matrix, w.pivots, true);
    for (int i = 0; job->values.data && i < side; i++)
        floats(job->values, 0)[i] = lm_saturate(-w.values[i]);
}

static void eigh(lm_device *device, const lm_eigh_job *jobs, int64_t count, lm_tensor workspace) {
    if (count == 0) return;
    int64_t bytes = LM_CARVING_BYTES;
    for (int64_t i = 0; i < count; i++)
        bytes = lm_max(bytes, eigh_job_bytes(lm_eigh_side(&jobs[i])));
#pragma omp parallel for num_threads(threads_for_jobs(device, count, bytes, workspace)) schedule(dynamic)
    for (int64_t i = 0; i < count; i++)
        run_eigh_job(&jobs[i], lm_carver_at(workspace, omp_get_thread_num() * bytes));
}

static void store_triangle(lm_tensor out, const double *triangle, int64_t length) {
    for (int64_t r = 0; r < out.rows; r++)
        for (int64_t c = 0; c < out.cols; c++)
            floats(out, r)[c] = c < r ? 0 : lm_saturate(triangle[c * length + r]);
}

/* This inverts r in place. A negligible pivot's row and column become those of the identity, so they do not affect the
 * rest of the inverse. */
static void invert_triangle(double *triangle, const double *pivots, int length, int count) {
    double least = LM_QR_NEGLIGIBLE * fabs(pivots[cblas_idamax(count, pivots, 1)]);
    for (int64_t c = 0; c < count; c++)
        for (int64_t r = 0; r <= c; r++)
            if (fabs(pivots[r]) <= least || fabs(pivots[c]) <= least) triangle[c * length + r] = r == c;
    LAPACKE_dtrtri_work(LAPACK_COL_MAJOR, 'U', 'N', count, triangle, length);
    for (int64_t i = 0; i < count; i++)
        if (fabs(pivots[i]) <= least) triangle[i * length + i] = 0;
}

static void zero_unless_finite(double *values, int64_t count) {
    bool finite = true;
    for (int64_t i = 0; i < count; i++)
        finite &= isfinite(values[i]) != 0;
    if (!finite) memset(values, 0, (size_t)count * sizeof *values);
}

static void qr(lm_device *device, const lm_qr_job *job, lm_tensor workspace) {
    (void)device;
    bool columns = !job->transposed;
    int64_t length = columns ? job->x.rows : job->x.cols, count = columns ? job->x.cols : job->x.rows;
    lm_carver from = lm_carver_at(workspace, 0);
    qr_workspace w = carve_qr(&from, length, count);
    assert(LM_CARVING_BYTES + from.bytes <= workspace.cols);
    widen(w.vectors, job->x, columns);
    zero_unless_finite(w.vectors, length * count);
    reflect(w.vectors, w.pivots, (int)length, (int)count, w.reflectors);
    for (int64_t c = 0; c < count; c++)
        for (int64_t r = 0; r <= c; r++)
            if (w.pivots[r] < 0) w.vectors[c * length + r] *= -1;
    if (job->r.data) store_triangle(job->r, w.vectors, length);
    if (job->r_inverse.data) {
        invert_triangle(w.vectors, w.pivots, (int)length, (int)count);
        store_triangle(job->r_inverse, w.vectors, length);
    }
    form_q(w.vectors, (int)length, (int)count, w.reflectors);
    narrow(job->q, w.vectors, w.pivots, columns);
}

void lm_cpu_install_linalg(lm_device *device) {
    device->svd_bytes = svd_bytes;
    device->qr_bytes = qr_bytes;
    device->eigh_bytes = eigh_bytes;
    device->singular_vectors = singular_vectors;
    device->eigh = eigh;
    device->qr = qr;
}
