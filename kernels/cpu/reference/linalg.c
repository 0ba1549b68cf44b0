/* Singular vectors and eigenvectors come from Jacobi rotations, and QR from Gram-Schmidt, so none shares a step with
 * the tuned devices. The fp64 matrices here hold a vector in each row. */
#include "kernels/cpu/reference/reference.h"

#include "kernels/linalg.h"

enum { MOST_SWEEPS = 60 };

static const double ROUNDING = 1e-14;

static lm_tensor carve_matrix(lm_carver *from, int64_t rows, int64_t cols) {
    return (lm_tensor){lm_carve(from, rows * cols, sizeof(double)), LM_F64, rows, cols, cols};
}

/* The workspace holds as many vectors as x's shorter side has entries, and a square matrix of that side. */
typedef struct {
    lm_tensor vectors, square;
} jacobi_workspace;

static jacobi_workspace carve_workspace(lm_carver *from, int64_t rows, int64_t cols) {
    int64_t side = lm_min(rows, cols);
    jacobi_workspace carved = {.vectors = carve_matrix(from, side, lm_max(rows, cols))};
    carved.square = carve_matrix(from, side, side);
    return carved;
}

static int64_t qr_bytes(lm_device *device, int64_t rows, int64_t cols) {
    (void)device;
    lm_carver counter = {0};
    carve_workspace(&counter, rows, cols);
    return LM_CARVING_BYTES + counter.bytes;
}

static int64_t svd_bytes(lm_device *device, int64_t rows, int64_t cols, int64_t vectors, int64_t jobs) {
    (void)vectors, (void)jobs;
    return qr_bytes(device, rows, cols);
}

static int64_t eigh_bytes(lm_device *device, int64_t side, int64_t jobs) {
    (void)jobs;
    return qr_bytes(device, side, side);
}

/* The vectors are x's rows or its columns, and the square is the identity. */
static jacobi_workspace load(lm_tensor workspace, lm_tensor x, bool columns) {
    lm_carver from = lm_carver_at(workspace, 0);
    jacobi_workspace loaded = carve_workspace(&from, x.rows, x.cols);
    assert(LM_CARVING_BYTES + from.bytes <= workspace.cols);
    bool finite = true;
    FOR_EACH(r, c, x)
        finite &= isfinite(get(x, r, c)) != 0;
    FOR_EACH(r, c, x)
        set(loaded.vectors, columns ? c : r, columns ? r : c, finite ? get(x, r, c) : 0);
    FOR_EACH(r, c, loaded.square)
        set(loaded.square, r, c, r == c);
    return loaded;
}

static void store(lm_tensor out, lm_tensor vectors, bool columns) {
    FOR_EACH(r, c, out)
        set(out, r, c, lm_saturate(get(vectors, columns ? c : r, columns ? r : c)));
}

static double *vector(lm_tensor vectors, int64_t i) {
    return lm_element(vectors, i, 0);
}

static double dot(lm_tensor vectors, int64_t i, int64_t j) {
    const double *a = vector(vectors, i), *b = vector(vectors, j);
    double sum = 0;
    for (int64_t c = 0; c < vectors.cols; c++)
        sum += a[c] * b[c];
    return sum;
}

static void scale(lm_tensor vectors, int64_t i, double factor) {
    for (int64_t c = 0; c < vectors.cols; c++)
        vector(vectors, i)[c] *= factor;
}

/* This removes from vector i its components along the earlier ones, twice over, and returns the norm of the rest. The
 * components are added to column i of r, which is optional. */
static double remove_earlier(lm_tensor vectors, int64_t i, lm_tensor r) {
    for (int pass = 0; pass < 2; pass++)
        for (int64_t j = 0; j < i; j++) {
            double part = dot(vectors, i, j);
            for (int64_t c = 0; c < vectors.cols; c++)
                vector(vectors, i)[c] -= part * vector(vectors, j)[c];
            if (r.data) add(r, j, i, part);
        }
    return sqrt(dot(vectors, i, i));
}

/* A vector that depends on the earlier ones gives way to the first unit vector that clearly does not. The squares of
 * the unit vectors' remainders add up to at least 1, so there is one. */
static void orthonormalize(lm_tensor vectors, lm_tensor r) {
    for (int64_t i = 0; i < vectors.rows; i++) {
        double whole = sqrt(dot(vectors, i, i)), norm = remove_earlier(vectors, i, r);
        bool dependent = norm <= ROUNDING * whole;
        if (r.data) set(r, i, i, dependent ? 0 : norm);
        for (int64_t unit = 0; dependent; unit++) {
            for (int64_t c = 0; c < vectors.cols; c++)
                set(vectors, i, c, c == unit);
            norm = remove_earlier(vectors, i, (lm_tensor){0});
            dependent = norm * norm * (double)vectors.cols < 0.5;
        }
        scale(vectors, i, 1 / norm);
    }
}

static void rotate(lm_tensor vectors, int64_t i, int64_t j, double cosine, double sine) {
    double *a = vector(vectors, i), *b = vector(vectors, j);
    for (int64_t c = 0; c < vectors.cols; c++) {
        double first = a[c];
        a[c] = cosine * first + sine * b[c];
        b[c] = cosine * b[c] - sine * first;
    }
}

/* This rotates each pair of vectors until they are orthogonal with the longer first, and the square's rows with them.
 * It skips a pair of mere rounding errors, and returns false if it rotated nothing. */
static bool sweep(jacobi_workspace w, double negligible_square) {
    bool changed = false;
    for (int64_t i = 0; i < w.vectors.rows; i++)
        for (int64_t j = i + 1; j < w.vectors.rows; j++) {
            double a = dot(w.vectors, i, i), b = dot(w.vectors, j, j), shared = dot(w.vectors, i, j);
            if (b <= negligible_square || (a >= b && fabs(shared) <= ROUNDING * sqrt(a * b))) continue;
            double angle = atan2(2 * shared, a - b) / 2;
            rotate(w.vectors, i, j, cos(angle), sin(angle));
            rotate(w.square, i, j, cos(angle), sin(angle));
            changed = true;
        }
    return changed;
}

static void store_with_signs(lm_tensor out, lm_tensor vectors, bool columns) {
    if (!out.data) return;
    for (int64_t i = 0; i < vectors.rows; i++) {
        float largest = 0;
        for (int64_t c = 0; c < vectors.cols; c++)
            if (fabsf((float)get(vectors, i, c)) > fabsf(largest)) largest = (float)get(vectors, i, c);
        if (largest < 0) scale(vectors, i, -1);
    }
    store(out, vectors, columns);
}

/* For a wide x = u s v^T, the rotations that take its rows to s v^T are u^T. */
static void singular_vectors(lm_device *device, const lm_svd_job *jobs, int64_t count, lm_tensor workspace) {
    (void)device;
    for (const lm_svd_job *job = jobs; job < jobs + count; job++) {
        bool wide = job->x.rows <= job->x.cols;
        jacobi_workspace w = load(workspace, job->x, !wide);
        double squares = 0;
        for (int64_t i = 0; i < w.vectors.rows; i++)
            squares += dot(w.vectors, i, i);
        for (int i = 0; i < MOST_SWEEPS; i++)
            if (!sweep(w, ROUNDING * ROUNDING * squares)) break;
        lm_tensor longer = lm_rows(w.vectors, 0, lm_svd_count(job));
        lm_tensor shorter = lm_rows(w.square, 0, longer.rows);
        orthonormalize(longer, (lm_tensor){0});
        store_with_signs(job->left, wide ? shorter : longer, true);
        store_with_signs(job->right, wide ? longer : shorter, false);
    }
}

/* This applies a = J a J^T and eigenvectors = J eigenvectors for each pair (i, j), where the rotation J makes a[i, j]
 * zero by an angle of at most pi / 4. It returns false if every a[i, j] was negligible already. */
static bool jacobi_sweep(lm_tensor a, lm_tensor eigenvectors, double negligible) {
    bool changed = false;
    for (int64_t i = 0; i < a.rows; i++)
        for (int64_t j = i + 1; j < a.rows; j++) {
            if (fabs(get(a, i, j)) <= negligible) continue;
            double gap = get(a, i, i) - get(a, j, j), angle = atan2(copysign(2, gap) * get(a, i, j), fabs(gap)) / 2;
            double cosine = cos(angle), sine = sin(angle);
            rotate(eigenvectors, i, j, cosine, sine);
            rotate(a, i, j, cosine, sine);
            for (int64_t r = 0; r < a.rows; r++) {
                double first = get(a, r, i), second = get(a, r, j);
                set(a, r, i, cosine * first + sine * second);
                set(a, r, j, cosine * second - sine * first);
            }
            changed = true;
        }
    return changed;
}

/* This sorts a's diagonal into descending order. A rotation by pi / 2 swaps two eigenvectors, apart from a sign. */
static void sort_eigenpairs(lm_tensor a, lm_tensor eigenvectors) {
    for (int64_t i = 0; i < a.rows; i++)
        for (int64_t j = i + 1; j < a.rows; j++) {
            double first = get(a, i, i), second = get(a, j, j);
            if (first >= second) continue;
            set(a, i, i, second);
            set(a, j, j, first);
            rotate(eigenvectors, i, j, 0, 1);
        }
}

static void eigh(lm_device *device, const lm_eigh_job *jobs, int64_t count, lm_tensor workspace) {
    (void)device;
    for (const lm_eigh_job *job = jobs; job < jobs + count; job++) {
        FOR_EACH(r, c, job->vectors) /* The output holds the whole symmetric matrix until the end. */
            set(job->vectors, r, c, get(job->x, lm_max(r, c), lm_min(r, c)));
        jacobi_workspace loaded = load(workspace, job->vectors, false);
        lm_tensor a = loaded.vectors, eigenvectors = loaded.square;
        double squares = 0;
        for (int64_t i = 0; i < lm_eigh_side(job); i++)
            squares += dot(a, i, i);
        for (int i = 0; i < MOST_SWEEPS; i++)
            if (!jacobi_sweep(a, eigenvectors, DBL_EPSILON * sqrt(squares))) break;
        sort_eigenpairs(a, eigenvectors);
        store_with_signs(job->vectors, eigenvectors, true);
        for (int64_t i = 0; job->values.data && i < a.rows; i++)
            set(job->values, 0, i, lm_saturate(get(a, i, i)));
    }
}

/* This inverts r in place, from the last row up and each row from its end. A negligible pivot's row and column are
 * zeros, and so add to no sum. */
static void invert_triangle(lm_tensor r) {
    double least = 0;
    for (int64_t i = 0; i < r.rows; i++)
        least = fmax(least, LM_QR_NEGLIGIBLE * get(r, i, i));
    for (int64_t i = r.rows - 1; i >= 0; i--)
        for (int64_t c = r.cols - 1; c >= i; c--) {
            double rest = i == c;
            for (int64_t j = i + 1; j <= c; j++)
                rest -= get(r, i, j) * get(r, j, c);
            set(r, i, c, get(r, i, i) > least ? rest / get(r, i, i) : 0);
        }
}

static void qr(lm_device *device, const lm_qr_job *job, lm_tensor workspace) {
    (void)device;
    jacobi_workspace factors = load(workspace, job->x, !job->transposed);
    orthonormalize(factors.vectors, factors.square);
    store(job->q, factors.vectors, !job->transposed);
    if (job->r.data) store(job->r, factors.square, false);
    if (!job->r_inverse.data) return;
    invert_triangle(factors.square);
    store(job->r_inverse, factors.square, false);
}

static void batched_qr(lm_device *device, const lm_qr_job *jobs, int64_t count, lm_tensor workspace) {
    for (int64_t i = 0; i < count; i++)
        qr(device, &jobs[i], workspace);
}

void lm_reference_install_linalg(lm_device *device) {
    device->svd_bytes = svd_bytes;
    device->qr_bytes = qr_bytes;
    device->eigh_bytes = eigh_bytes;
    device->singular_vectors = singular_vectors;
    device->eigh = eigh;
    device->qr = qr;
    device->batched_qr = batched_qr;
}
