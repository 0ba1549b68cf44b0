/* Cholesky QR finds q = x r^-1, where r^T r = x^T x, in fp64 and in two matmuls. For a thin matrix that is several
 * times faster than Householder QR, which remains for the matrices whose columns are almost dependent. */
#include "kernels/cpu/internal.h"

#include <cblas.h>
#include <lapacke.h>

#include "kernels/linalg.h"

/* This many entries of each vector are widened at a time. No more would fit in the workspace of a square matrix. */
enum { PANEL = 64 };

/* q^T q differs from the identity by about 1e-16 times the squared condition number. Up to the first of these limits
 * that is below fp32's rounding, and up to the second another pass over q removes it. */
static const double ONE_PASS_LIMIT = 1e8, TWO_PASS_LIMIT = 1e13;

typedef struct {
    bool columns; /* The vectors are x's columns, and not its rows. */
    int length, count;
    double *triangle; /* This row-major upper triangle [count, count] holds x^T x, then r, and then r^-1. */
    double *squares;  /* [count]: the vectors' squared norms */
    double *panel;    /* This has the layout of x. */
} cholesky_workspace;

static cholesky_workspace carve(const lm_qr_job *job, lm_tensor workspace) {
    int64_t length = lm_max(job->x.rows, job->x.cols), count = lm_min(job->x.rows, job->x.cols);
    assert(count == (job->transposed ? job->x.rows : job->x.cols));
    lm_carver from = lm_carver_at(workspace, 0);
    cholesky_workspace w = {!job->transposed, (int)length, (int)count};
    w.triangle = lm_carve(&from, count * count, sizeof(double));
    w.squares = lm_carve(&from, count, sizeof(double));
    w.panel = lm_carve(&from, count * PANEL, sizeof(double));
    assert(LM_CARVING_BYTES + from.bytes <= workspace.cols);
    return w;
}

static lm_tensor panel_of(const cholesky_workspace *w, lm_tensor x, int first) {
    int64_t entries = lm_min(PANEL, w->length - first);
    return w->columns ? lm_rows(x, first, entries) : lm_cols(x, first, entries);
}

static void widen(double *panel, lm_tensor x) {
    for (int64_t r = 0; r < x.rows; r++) {
        const float *row = floats(x, r);
        for (int64_t c = 0; c < x.cols; c++)
            panel[r * x.cols + c] = row[c];
    }
}

static void narrow(lm_tensor x, const double *panel) {
    for (int64_t r = 0; r < x.rows; r++) {
        float *row = floats(x, r);
        for (int64_t c = 0; c < x.cols; c++)
            row[c] = (float)panel[r * x.cols + c];
    }
}

/* This finds r^-1 and returns |D r^-1|^2, in the Frobenius norm and with the vectors' norms on the diagonal of D. That
 * stands for the squared condition number of x D^-1. It is infinite or NaN if x is singular or not finite. */
static double find_inverse(const cholesky_workspace *w, lm_tensor x) {
    int count = w->count;
    for (int first = 0; first < w->length; first += PANEL) {
        lm_tensor part = panel_of(w, x, first);
        widen(w->panel, part);
        cblas_dsyrk(CblasRowMajor, CblasUpper, w->columns ? CblasTrans : CblasNoTrans, count,
                    (int)(w->columns ? part.rows : part.cols), 1, w->panel, (int)part.cols, first > 0, w->triangle,
                    count);
    }
    cblas_dcopy(count, w->triangle, count + 1, w->squares, 1);
    if (LAPACKE_dpotrf_work(LAPACK_COL_MAJOR, 'L', count, w->triangle, count) ||
        LAPACKE_dtrtri_work(LAPACK_COL_MAJOR, 'L', 'N', count, w->triangle, count))
        return INFINITY;
    double sum = 0;
    for (int i = 0; i < count; i++) {
        const double *row = w->triangle + (int64_t)i * count + i;
        sum += w->squares[i] * cblas_ddot(count - i, row, 1, row, 1);
    }
    return sum;
}

static void apply_inverse(const cholesky_workspace *w, lm_tensor q, lm_tensor x) {
    for (int first = 0; first < w->length; first += PANEL) {
        lm_tensor part = panel_of(w, x, first);
        widen(w->panel, part);
        cblas_dtrmm(CblasRowMajor, w->columns ? CblasRight : CblasLeft, CblasUpper,
                    w->columns ? CblasNoTrans : CblasTrans, CblasNonUnit, (int)part.rows, (int)part.cols, 1,
                    w->triangle, w->count, w->panel, (int)part.cols);
        narrow(panel_of(w, q, first), w->panel);
    }
}

/* A pass multiplies x by an upper triangle with a positive diagonal, so its result has the same q as x has. */
static void run_job(lm_device *device, lm_qr_job job, lm_tensor workspace) {
    cholesky_workspace w = carve(&job, workspace);
    for (int pass = 0; pass < 2 && lm_qr_is_for_q_alone(&job); pass++) {
        double squared_condition = find_inverse(&w, job.x);
        if (!(squared_condition <= TWO_PASS_LIMIT)) break;
        apply_inverse(&w, job.q, job.x);
        if (squared_condition <= ONE_PASS_LIMIT) return;
        job.x = job.q;
    }
    device->qr(device, &job, workspace);
}

static void batched_qr(lm_device *device, const lm_qr_job *jobs, int64_t count, lm_tensor workspace) {
    for (int64_t i = 0; i < count; i++)
        run_job(device, jobs[i], workspace);
}

void lm_cpu_install_batched_qr(lm_device *device) {
    device->batched_qr = batched_qr;
}
