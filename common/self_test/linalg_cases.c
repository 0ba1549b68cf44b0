/* These cases cover the SVD, eigh and QR. Where the vectors are not unique, only what holds for all choices is
 * compared. */
#include <math.h>

#include "common/self_test/cases.h"

enum { MOST_QR_JOBS = 60 };

static lm_tensor workspace(lm_bench *b, int64_t bytes) {
    return (lm_tensor){lm_bench_scratch(b, 1, lm_ceil_div(bytes, sizeof(float))).data, LM_U8, 1, bytes, bytes};
}

static lm_tensor workspace_for_both(lm_bench *b, int64_t rows, int64_t cols, int64_t vectors) {
    lm_device *device = b->device;
    return workspace(b,
                     lm_max(device->svd_bytes(device, rows, cols, vectors, 1), device->qr_bytes(device, rows, cols)));
}

/* This computes the Gram matrix of x's columns, or of its rows. */
static void gram_matrix(lm_bench *b, lm_tensor x, bool columns) {
    int64_t count = columns ? x.cols : x.rows;
    lm_product product = {.transpose_a = columns, .transpose_b = !columns, .alpha = 1};
    b->device->matmul(b->device, output(b, count, count), x, x, product);
}

/* The sizes are rows, cols, k and the entries' power of ten. One call asks for both sides, for each alone, for the
 * transposed shape and for a smaller one. */
static void singular_vectors(lm_bench *b, const int64_t *n) {
    const int64_t shapes[5][2] = {
        {n[0], n[1]}, {n[0], n[1]}, {n[0], n[1]}, {n[1], n[0]}, {lm_min(n[0], 3), lm_min(n[1], 2)}};
    lm_svd_job jobs[5] = {0};
    for (int i = 0; i < 5; i++) {
        int64_t rows = shapes[i][0], cols = shapes[i][1], k = lm_min(n[2], lm_min(rows, cols));
        jobs[i].x = input(b, rows, cols, pow(10, (double)n[3]));
        if (i != 1) jobs[i].left = output(b, rows, k);
        if (i != 2) jobs[i].right = output(b, k, cols);
    }
    b->device->singular_vectors(b->device, jobs, 5, workspace(b, b->device->svd_bytes(b->device, n[0], n[1], n[2], 5)));
}

/* The sizes are rows, cols and the entries' power of ten. QR runs with all outputs, then transposed and in place, and
 * then with q alone. */
static void qr(lm_bench *b, const int64_t *n) {
    lm_tensor w = workspace(b, b->device->qr_bytes(b->device, n[0], n[1]));
    for (int i = 0; i < 3; i++) {
        lm_qr_job job = {.x = input(b, n[i == 1], n[i != 1], pow(10, (double)n[2])), .transposed = i == 1};
        job.q = i == 1 ? job.x : output(b, n[0], n[1]);
        if (i == 0) job.r = output(b, n[1], n[1]);
        if (i != 2) job.r_inverse = output(b, n[1], n[1]);
        b->device->qr(b->device, &job, w);
    }
}

static void run_batched_qr(lm_bench *b, const lm_qr_job *jobs, int64_t count) {
    b->device->batched_qr(b->device, jobs, count,
                          workspace(b, b->device->qr_bytes(b->device, jobs->x.rows, jobs->x.cols)));
}

/* The sizes are rows, cols, the entries' power of ten and the number of jobs, which is above 3. The second job is
 * transposed and in place, and the third also asks for r. The others are small, and share a tensor. */
static void batched_qr(lm_bench *b, const int64_t *n) {
    lm_qr_job jobs[MOST_QR_JOBS] = {0};
    assert(n[3] <= MOST_QR_JOBS);
    for (int i = 0; i < 3; i++) {
        jobs[i] = (lm_qr_job){.x = input(b, n[i == 1], n[i != 1], pow(10, (double)n[2])), .transposed = i == 1};
        jobs[i].q = i == 1 ? jobs[i].x : output(b, n[0], n[1]);
    }
    jobs[2].r = output(b, n[1], n[1]);
    int64_t length = lm_min(n[0], 7);
    lm_tensor shared = input(b, (n[3] - 3) * length, lm_min(n[1], 3), 1);
    for (int i = 3; i < n[3]; i++)
        jobs[i].q = jobs[i].x = lm_cols(lm_rows(shared, (i - 3) * length, length), 0, lm_min(n[1], 1 + i % 3));
    run_batched_qr(b, jobs, n[3]);
}

/* The sizes are rows and cols. One call has zeros, one infinity among ones, and NaN, and then a constant matrix, whose
 * q is unique in its first column alone. */
static void batched_qr_without_full_rank(lm_bench *b, const int64_t *n) {
    lm_qr_job jobs[4] = {0};
    for (int i = 0; i < 4; i++) {
        lm_tensor x = jobs[i].x = lm_bench_scratch(b, n[0], n[1]);
        if (i != 2) b->device->fill(b->device, x, 0.3 * i);
        if (i == 1) b->device->fill(b->device, lm_cols(lm_rows(x, n[0] - 1, 1), n[1] - 1, 1), INFINITY);
        jobs[i].q = i < 3 ? output(b, n[0], n[1]) : x;
    }
    run_batched_qr(b, jobs, 4);
    gram_matrix(b, jobs[3].q, true);
    lm_tensor first = lm_cols(jobs[3].q, 0, 1), copy = output(b, n[0], 1);
    LM_COMPUTE(b->device, "copy = first", copy, first);
}

/* The sizes are rows and cols. The matrices are 1 plus noise of 1e-2, 1e-5 and 1e-6, so their columns are ever closer
 * to dependent, and a CPU takes each of its three paths. Every device rounds the sums alike. */
static void batched_qr_of_close_columns(lm_bench *b, const int64_t *n) {
    static const double noise[3] = {1e-2, 1e-5, 1e-6};
    lm_qr_job jobs[3] = {0};
    for (int i = 0; i < 3; i++) {
        lm_tensor x = input(b, n[0], n[1], noise[i]);
        LM_COMPUTE(b->device, "x = x + 1", x);
        jobs[i] = (lm_qr_job){.q = x, .x = x};
    }
    run_batched_qr(b, jobs, 3);
}

/* The sizes are rows, cols and k. The inputs are zeros, one infinity among ones, and NaN. */
static void no_directions(lm_bench *b, const int64_t *n) {
    lm_tensor w = workspace_for_both(b, n[0], n[1], n[2]);
    for (int i = 0; i < 3; i++) {
        lm_tensor x = lm_bench_scratch(b, n[0], n[1]);
        if (i < 2) b->device->fill(b->device, x, i);
        if (i == 1) b->device->fill(b->device, lm_cols(lm_rows(x, n[0] - 1, 1), n[1] - 1, 1), INFINITY);
        lm_svd_job svd = {.x = x, .left = output(b, n[0], n[2])};
        svd.right = output(b, n[2], n[1]);
        b->device->singular_vectors(b->device, &svd, 1, w);
        lm_qr_job job = {.x = x, .q = output(b, n[0], n[1])};
        job.r = output(b, n[1], n[1]);
        job.r_inverse = output(b, n[1], n[1]);
        b->device->qr(b->device, &job, w);
    }
}

/* The sizes are rows, cols and k. The matrix is constant, so its rounding errors are of rank one too and dwindle at
 * each reflection. */
static void rank_one(lm_bench *b, const int64_t *n) {
    lm_tensor w = workspace_for_both(b, n[0], n[1], n[2]), x = output(b, n[0], n[1]);
    b->device->fill(b->device, x, 0.3);
    lm_svd_job svd = {.x = x, .left = lm_bench_scratch(b, n[0], n[2])};
    svd.right = lm_bench_scratch(b, n[2], n[1]);
    b->device->singular_vectors(b->device, &svd, 1, w);
    gram_matrix(b, svd.left, true);
    gram_matrix(b, svd.right, false);
    b->device->matmul(b->device, output(b, n[0], n[1]), lm_cols(svd.left, 0, 1), lm_rows(svd.right, 0, 1),
                      (lm_product){.alpha = 1});

    lm_qr_job job = {.x = x, .q = lm_bench_scratch(b, n[0], n[1])};
    job.r = output(b, n[1], n[1]);
    job.r_inverse = output(b, n[1], n[1]);
    b->device->qr(b->device, &job, w);
    gram_matrix(b, job.q, true);
}

/* The sizes are rows and cols. The singular values of orthonormal columns are all 1, up to their rounding. */
static void equal_values(lm_bench *b, const int64_t *n) {
    lm_tensor w = workspace_for_both(b, n[0], n[1], n[1]), x = input(b, n[0], n[1], 1);
    b->device->qr(b->device, &(lm_qr_job){.q = x, .x = x}, w);
    lm_svd_job svd = {.x = x, .left = lm_bench_scratch(b, n[0], n[1])};
    svd.right = lm_bench_scratch(b, n[1], n[1]);
    b->device->singular_vectors(b->device, &svd, 1, w);
    gram_matrix(b, svd.left, true);
    gram_matrix(b, svd.left, false); /* This is the projector onto x's columns. */
    gram_matrix(b, svd.right, false);
}

static void run_eigh(lm_bench *b, const lm_eigh_job *jobs, int64_t count) {
    b->device->eigh(b->device, jobs, count, workspace(b, b->device->eigh_bytes(b->device, jobs[0].x.rows, count)));
}

/* The sizes are the side and the entries' power of ten. Each x is indefinite, and its upper triangle holds other random
 * values. One call has a job with both outputs, one in place, one without eigenvalues and with NaN in its upper
 * triangle, and a smaller one. */
static void eigh(lm_bench *b, const int64_t *n) {
    lm_eigh_job jobs[4] = {0};
    for (int i = 0; i < 4; i++) {
        int64_t side = i == 3 ? lm_min(n[0], 3) : n[0];
        jobs[i].x = input(b, side, side, pow(10, (double)n[1]));
        jobs[i].vectors = i == 1 ? jobs[i].x : output(b, side, side);
        if (i != 2) jobs[i].values = output(b, 1, side);
    }
    lm_tensor corner = lm_cols(lm_rows(jobs[2].x, 0, 1), 1, n[0] - 1);
    if (corner.cols > 0) b->device->fill(b->device, corner, NAN);
    run_eigh(b, jobs, 4);
    if (corner.cols > 0) b->device->fill(b->device, corner, 0); /* The inputs are compared too, and NaN would fail. */
}

/* The size is the side. One call has zeros, one infinity among ones, and NaN, and then an ordinary x. */
static void eigh_of_zeros(lm_bench *b, const int64_t *n) {
    lm_eigh_job jobs[4] = {0};
    for (int i = 0; i < 4; i++) {
        lm_tensor x = jobs[i].x = i < 3 ? lm_bench_scratch(b, n[0], n[0]) : input(b, n[0], n[0], 1);
        if (i < 2) b->device->fill(b->device, x, i);
        if (i == 1) b->device->fill(b->device, lm_cols(lm_rows(x, n[0] - 1, 1), 0, 1), INFINITY);
        jobs[i].vectors = output(b, n[0], n[0]);
        jobs[i].values = output(b, 1, n[0]);
    }
    run_eigh(b, jobs, 4);
}

/* The sizes are the side and k. With orthonormal q[side, 2 k] = [p m], x = 2 p p^T - m m^T has the eigenvalues 2, 0 and
 * -1, each repeated. The vectors are not unique, but the projector onto each eigenspace is. */
static void repeated_eigenvalues(lm_bench *b, const int64_t *n) {
    lm_device *device = b->device;
    int64_t side = n[0], k = n[1];
    lm_tensor q = input(b, side, 2 * k, 1);
    device->qr(device, &(lm_qr_job){.q = q, .x = q}, workspace(b, device->qr_bytes(device, side, 2 * k)));
    lm_eigh_job job = {.x = output(b, side, side)};
    lm_tensor p = lm_cols(q, 0, k), m = lm_cols(q, k, k);
    device->matmul(device, job.x, p, p, (lm_product){.transpose_b = true, .alpha = 2});
    device->matmul(device, job.x, m, m, (lm_product){.transpose_b = true, .alpha = -1, .beta = 1});
    job.vectors = lm_bench_scratch(b, side, side);
    job.values = output(b, 1, side);
    run_eigh(b, &job, 1);
    gram_matrix(b, job.vectors, true);
    gram_matrix(b, lm_cols(job.vectors, 0, k), false);
    gram_matrix(b, lm_cols(job.vectors, side - k, k), false);
}

/* The size is the side. A constant matrix has rank one, exactly. */
static void eigh_of_rank_one(lm_bench *b, const int64_t *n) {
    lm_eigh_job job = {.x = output(b, n[0], n[0])};
    b->device->fill(b->device, job.x, 0.3);
    job.vectors = lm_bench_scratch(b, n[0], n[0]);
    job.values = output(b, 1, n[0]);
    run_eigh(b, &job, 1);
    gram_matrix(b, job.vectors, true);
    gram_matrix(b, lm_cols(job.vectors, 0, 1), false);
}

const lm_case lm_linalg_cases[] = {
    {"linalg, singular vectors of one value", singular_vectors, {1, 1, 1}, 1e-6, .fp32_only = true},
    {"linalg, singular vectors of one row", singular_vectors, {1, 37, 1}, 1e-6, .fp32_only = true},
    {"linalg, singular vectors, odd", singular_vectors, {45, 19, 7}, 1e-6, .fp32_only = true},
    {"linalg, singular vectors, square", singular_vectors, {40, 40, 11}, 1e-6, .fp32_only = true},
    {"linalg, singular vectors, all", singular_vectors, {13, 35, 13}, 1e-6, .fp32_only = true},
    {"linalg, singular vectors, several panels", singular_vectors, {3, 1061, 2}, 1e-6, .fp32_only = true},
    {"linalg, singular vectors, subnormal", singular_vectors, {9, 14, 4, -41}, 1e-6, .fp32_only = true},
    {"linalg, singular vectors, huge", singular_vectors, {14, 9, 4, 38}, 1e-6, .fp32_only = true},
    {"linalg, qr of one value", qr, {1, 1}, 1e-6, .fp32_only = true},
    {"linalg, qr of one column", qr, {301, 1}, 1e-6, .fp32_only = true},
    {"linalg, qr, odd", qr, {67, 37}, 1e-6, .fp32_only = true},
    {"linalg, qr, square", qr, {21, 21}, 1e-6, .fp32_only = true},
    {"linalg, qr, subnormal", qr, {14, 5, -41}, 1e-6, .fp32_only = true},
    {"linalg, qr, huge", qr, {75, 5, 38}, 1e-6, .fp32_only = true},
    {"linalg, batched qr of one value", batched_qr, {1, 1, 0, 4}, 1e-6, .fp32_only = true},
    {"linalg, batched qr, small", batched_qr, {35, 5, 0, 4}, 1e-6, .fp32_only = true},
    {"linalg, batched qr, odd", batched_qr, {131, 37, 0, 4}, 1e-6, .fp32_only = true},
    {"linalg, batched qr, square", batched_qr, {33, 33, 0, 4}, 1e-6, .fp32_only = true},
    {"linalg, batched qr, many", batched_qr, {9, 3, 0, MOST_QR_JOBS}, 1e-6, .fp32_only = true},
    {"linalg, batched qr, long", batched_qr, {16411, 2, 0, 4}, 1e-6, .fp32_only = true},
    {"linalg, batched qr, subnormal", batched_qr, {14, 5, -41, 4}, 1e-6, .fp32_only = true},
    {"linalg, batched qr, huge", batched_qr, {75, 5, 38, 4}, 1e-6, .fp32_only = true},
    {"linalg, batched qr of close columns", batched_qr_of_close_columns, {67, 19}, 1e-6, .fp32_only = true},
    {"linalg, batched qr without full rank", batched_qr_without_full_rank, {53, 33}, 2e-6, .fp32_only = true},
    {"linalg, zeros and values that are not finite", no_directions, {19, 11, 5}, 1e-6, .fp32_only = true},
    {"linalg, rank one", rank_one, {53, 33, 29}, 2e-6, .fp32_only = true},
    {"linalg, equal singular values", equal_values, {41, 34}, 2e-6, .fp32_only = true},
    {"linalg, eigh of one value", eigh, {1}, 1e-6, .fp32_only = true},
    {"linalg, eigh, odd", eigh, {37}, 1e-6, .fp32_only = true},
    {"linalg, eigh, subnormal", eigh, {9, -41}, 1e-6, .fp32_only = true},
    {"linalg, eigh, huge", eigh, {21, 38}, 1e-6, .fp32_only = true},
    {"linalg, eigh of zeros and of values that are not finite", eigh_of_zeros, {11}, 1e-6, .fp32_only = true},
    {"linalg, eigh, repeated eigenvalues", repeated_eigenvalues, {35, 12}, 2e-6, .fp32_only = true},
    {"linalg, eigh, rank one", eigh_of_rank_one, {33}, 2e-6, .fp32_only = true},
    {NULL},
};
