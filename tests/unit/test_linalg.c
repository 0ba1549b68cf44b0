/* Singular vectors, eigendecompositions and QR on the CPU, against matrices that are built from their answers. */
#include "tests/support/testing.h"

#include <float.h>
#include <stdlib.h>

#include "common/base/memory.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/reference/reference.h"
#include "kernels/random.h"

enum { PADDING = 3, MOST_HELD = 256 };

static const lm_comm ALONE = {.world_size = 1, .local_world_size = 1, .cores = 1};
static const double ROUNDED = 2 * FLT_EPSILON; /* in a product of two unit vectors that were rounded to fp32 */
static const int64_t SHAPES[][2] = {{1, 1}, {1, 9}, {9, 1}, {24, 24}, {17, 140}, {140, 17}};
static const int64_t SIDES[] = {1, 2, 9, 53}; /* LAPACK divides and conquers above 25. */

static lm_device device;
static void *held[MOST_HELD];
static int held_count;

static void *hold(int64_t bytes) {
    assert_true(held_count < MOST_HELD);
    return held[held_count++] = memset(lm_alloc(bytes, 1), 0xff, (size_t)bytes);
}

static void release_all(void) {
    while (held_count > 0)
        free(held[--held_count]);
}

/* NaN throughout, its padding included. */
static lm_tensor matrix(int64_t rows, int64_t cols) {
    return (lm_tensor){hold(rows * (cols + PADDING) * (int64_t)sizeof(float)), LM_F32, rows, cols, cols + PADDING};
}

static lm_tensor random_matrix(int64_t rows, int64_t cols, double scale) {
    lm_tensor x = matrix(rows, cols);
    FOR_EACH(r, c, x)
        set(x, r, c, scale * (2 * lm_uniform(rows, r * cols + c) - 1));
    return x;
}

static lm_tensor bytes_at_odd_address(int64_t bytes) {
    return (lm_tensor){(char *)hold(bytes + 1) + 1, LM_U8, 1, bytes, bytes};
}

/* Without vectors, the workspace is for QR. */
static lm_tensor workspace(lm_tensor x, int64_t vectors, int64_t jobs) {
    return bytes_at_odd_address(vectors > 0 ? device.svd_bytes(&device, x.rows, x.cols, vectors, jobs)
                                            : device.qr_bytes(&device, x.rows, x.cols));
}

/* Entry j of vector i of an orthonormal basis, a sine transform's, whose entries differ in magnitude. */
static double basis(int64_t length, int64_t i, int64_t j) {
    double size = (double)length + 0.5;
    return sqrt(2 / size) * sin(M_PI * ((double)i + 0.5) * (double)(j + 1) / size);
}

/* The matrix with these bases' vectors on its two sides, and the singular values value(0), value(1), ... */
static lm_tensor with_values(int64_t rows, int64_t cols, double scale, double (*value)(int64_t i)) {
    lm_tensor x = matrix(rows, cols);
    FOR_EACH(r, c, x) {
        double sum = 0;
        for (int64_t i = 0; i < lm_min(rows, cols); i++)
            sum += value(i) * basis(rows, i, r) * basis(cols, i, c);
        set(x, r, c, scale * sum);
    }
    return x;
}

static double falling(int64_t i) {
    return pow(0.7, (double)i);
}

static double steep(int64_t i) {
    return pow(0.1, (double)i);
}

static double only_the_first(int64_t i) {
    return i == 0;
}

static double in_fours(int64_t i) {
    return falling(i / 4 * 4);
}

/* Of the columns, or else of the rows. */
static double entry(lm_tensor vectors, bool columns, int64_t i, int64_t j) {
    return columns ? get(vectors, j, i) : get(vectors, i, j);
}

static void expect_untouched_padding(lm_tensor x) {
    for (int64_t r = 0; r < x.rows; r++)
        assert_memory_equal(lm_element(x, r, x.cols), ((int32_t[PADDING]){-1, -1, -1}), PADDING * sizeof(float));
}

static void expect_orthonormal(lm_tensor vectors, bool columns) {
    int64_t count = columns ? vectors.cols : vectors.rows, length = columns ? vectors.rows : vectors.cols;
    for (int64_t a = 0; a < count; a++)
        for (int64_t b = 0; b <= a; b++) {
            double sum = 0;
            for (int64_t j = 0; j < length; j++)
                sum += entry(vectors, columns, a, j) * entry(vectors, columns, b, j);
            expect_near(sum, a == b, ROUNDED);
        }
    expect_untouched_padding(vectors);
}

static void expect_sign_rule(lm_tensor vectors, bool columns) {
    int64_t count = columns ? vectors.cols : vectors.rows, length = columns ? vectors.rows : vectors.cols;
    for (int64_t i = 0; i < count; i++) {
        double highest = -1, lowest = 1;
        for (int64_t j = 0; j < length; j++) {
            highest = fmax(highest, entry(vectors, columns, i, j));
            lowest = fmin(lowest, entry(vectors, columns, i, j));
        }
        assert_true(highest > 0 && highest >= -lowest);
    }
}

/* Vector i is within this distance of the span of the basis's vectors `first` to `last`. */
static void expect_in_span(lm_tensor vectors, bool columns, int64_t i, int64_t first, int64_t last, double distance) {
    int64_t length = columns ? vectors.rows : vectors.cols;
    double outside = 0;
    for (int64_t other = 0; other < length; other++) {
        double part = 0;
        for (int64_t j = 0; j < length; j++)
            part += entry(vectors, columns, i, j) * basis(length, other, j);
        if (other < first || other > last) outside += part * part;
    }
    expect_near(sqrt(outside), 0, distance);
}

static void expect_diagonal(lm_tensor x, double value) {
    FOR_EACH(r, c, x)
        expect_near(get(x, r, c), r == c ? value : 0, 0);
}

static void expect_same_bits(lm_tensor a, lm_tensor b) {
    assert_memory_equal(a.data, b.data, (size_t)(a.rows * a.stride) * sizeof(float));
}

static void expect_finite(lm_tensor x) {
    FOR_EACH(r, c, x)
        assert_true(isfinite(get(x, r, c)));
}

/* With the checks that hold for every x. */
static lm_svd_job svd(lm_tensor x, int64_t k) {
    lm_svd_job job = {.left = matrix(x.rows, k), .right = matrix(k, x.cols), .x = x};
    device.singular_vectors(&device, &job, 1, workspace(x, k, 1));
    for (int left = 0; left < 2; left++) {
        expect_orthonormal(left ? job.left : job.right, left);
        expect_sign_rule(left ? job.left : job.right, left);
    }
    return job;
}

/* Likewise; a wide x is taken as transposed. */
static lm_qr_job qr(lm_tensor x) {
    int64_t k = lm_min(x.rows, x.cols);
    lm_qr_job job = {matrix(x.rows, x.cols), matrix(k, k), matrix(k, k), x, x.rows < x.cols};
    device.qr(&device, &job, workspace(x, 0, 1));
    expect_orthonormal(job.q, !job.transposed);
    FOR_EACH(r, c, job.r)
        assert_true(r > c ? get(job.r, r, c) == 0 && get(job.r_inverse, r, c) == 0 : r < c || get(job.r, r, c) >= 0);
    for (int inverse = 0; inverse < 2; inverse++) {
        expect_finite(inverse ? job.r_inverse : job.r);
        expect_untouched_padding(inverse ? job.r_inverse : job.r);
    }
    return job;
}

static void expect_q_r_to_be_x(lm_qr_job job) {
    FOR_EACH(r, c, job.x) {
        int64_t i = job.transposed ? r : c, j = job.transposed ? c : r;
        double sum = 0, size = 0;
        for (int64_t term = 0; term <= i; term++) {
            sum += entry(job.q, !job.transposed, term, j) * get(job.r, term, i);
            size = hypot(size, get(job.r, term, i));
        }
        expect_near(sum, get(job.x, r, c), ROUNDED * size);
    }
}

/* r r_inverse is the identity, without row and column `left_out`. */
static void expect_inverse(lm_qr_job job, int64_t left_out) {
    FOR_EACH(r, c, job.r) {
        double sum = 0, size = 0;
        for (int64_t term = 0; term < job.r.rows; term++) {
            sum += get(job.r, r, term) * get(job.r_inverse, term, c);
            size += fabs(get(job.r, r, term) * get(job.r_inverse, term, c));
        }
        if (r == left_out || c == left_out)
            expect_near(get(job.r_inverse, r, c), 0, 0);
        else
            expect_near(sum, r == c, ROUNDED * size);
    }
}

typedef void (*shape_check)(int64_t rows, int64_t cols);
typedef void (*side_check)(int64_t side);

/* The reference loops are held to the same as the tuned device. */
static void open_device(bool tuned) {
    if (tuned)
        assert_true(lm_cpu_open(&device, &ALONE, 2, lm_cpu_vector_level()));
    else
        lm_reference_open(&device, &ALONE);
}

static void on_every_side_and_device(void **state) {
    const side_check *check = *state;
    for (int tuned = 0; tuned < 2; tuned++) {
        open_device(tuned);
        for (int i = 0; i < LM_COUNT_OF(SIDES); i++) {
            (*check)(SIDES[i]);
            release_all();
        }
        if (tuned) device.close(&device);
    }
}

static void on_every_shape_and_device(void **state) {
    const shape_check *check = *state;
    for (int tuned = 0; tuned < 2; tuned++) {
        open_device(tuned);
        for (int i = 0; i < LM_COUNT_OF(SHAPES); i++) {
            (*check)(SHAPES[i][0], SHAPES[i][1]);
            release_all();
        }
        if (tuned) device.close(&device);
    }
}

/* Rounding x moves a vector by at most that rounding over the gap to the nearest other singular value. */
static void expect_vectors(lm_svd_job job, double (*value)(int64_t i), int64_t count, int64_t multiplicity) {
    for (int64_t i = 0; i < lm_min(count, job.left.cols); i++) {
        int64_t first = i - i % multiplicity, last = first + multiplicity - 1;
        double distance = ROUNDED / (value(last) - value(last + 1));
        expect_in_span(job.left, true, i, first, last, distance);
        expect_in_span(job.right, false, i, first, last, distance);
    }
}

static void the_leading_vectors_are_found_at_any_scale(int64_t rows, int64_t cols) {
    static const double scales[] = {1, 1e-33, 1e38};
    int64_t side = lm_min(rows, cols), counts[] = {1, lm_min(5, side), side};
    for (int scale = 0; scale < LM_COUNT_OF(scales); scale++)
        for (int k = 0; k < LM_COUNT_OF(counts); k++)
            expect_vectors(svd(with_values(rows, cols, scales[scale], falling), counts[k]), falling, side, 1);
}

/* A Gram matrix in fp32 would lose those below 3e-4 of the largest. */
static void small_singular_values_keep_their_vectors(int64_t rows, int64_t cols) {
    expect_vectors(svd(with_values(rows, cols, 1, steep), lm_min(rows, cols)), steep, 6, 1);
}

static void repeated_singular_values_give_their_span(int64_t rows, int64_t cols) {
    lm_tensor x = with_values(rows, cols, 1, in_fours);
    expect_vectors(svd(x, lm_min(6, lm_min(rows, cols))), in_fours, 6, 4);
    FOR_EACH(r, c, x)
        set(x, r, c, r == c); /* exactly repeated */
    svd(x, lm_min(rows, cols));
}

static void rank_one_still_gives_orthonormal_vectors(int64_t rows, int64_t cols) {
    lm_tensor x = with_values(rows, cols, 1, only_the_first);
    expect_vectors(svd(x, lm_min(rows, cols)), only_the_first, 1, 1);
    expect_q_r_to_be_x(qr(x));
    for (int lone = 0; lone < 2; lone++) { /* exactly of rank one: a constant, and one entry */
        FOR_EACH(r, c, x)
            set(x, r, c, lone && (r < rows - 1 || c < cols - 1) ? 0 : -1);
        lm_svd_job job = svd(x, lm_min(rows, cols));
        expect_near(get(job.left, rows - 1, 0), lone ? 1 : 1 / sqrt((double)rows), ROUNDED);
        expect_near(get(job.right, 0, cols - 1), lone ? 1 : 1 / sqrt((double)cols), ROUNDED);
        expect_q_r_to_be_x(qr(x));
    }
}

/* left^T x right^T is diagonal, and its magnitudes do not rise. */
static void expect_falling_diagonal(lm_svd_job job, double tolerance) {
    double previous = INFINITY;
    for (int64_t a = 0; a < job.left.cols; a++)
        for (int64_t b = 0; b < job.left.cols; b++) {
            double sum = 0;
            FOR_EACH(r, c, job.x)
                if (get(job.x, r, c) != 0) sum += get(job.left, r, a) * get(job.x, r, c) * get(job.right, b, c);
            assert_true(fabs(sum) <= (a == b ? previous : 0) + tolerance);
            if (a == b) previous = fabs(sum);
        }
}

/* Many of their singular values are exactly equal. Some square ones need the tuned device's last resort. */
static void scattered_ones_are_made_diagonal(int64_t rows, int64_t cols) {
    for (int key = 0; key < (rows == cols ? 24 : 1); key++) {
        lm_tensor x = matrix(rows, cols);
        double squares = 0;
        FOR_EACH(r, c, x) {
            set(x, r, c, lm_uniform(key, r * cols + c) < 1.3 / (double)lm_max(rows, cols));
            squares += get(x, r, c);
        }
        expect_falling_diagonal(svd(x, lm_min(rows, cols)), ROUNDED * sqrt(squares));
    }
}

static void zeros_and_what_is_not_finite_give_unit_vectors(int64_t rows, int64_t cols) {
    static const double last_entries[] = {0, NAN, INFINITY, -INFINITY};
    for (int i = 0; i < LM_COUNT_OF(last_entries); i++) {
        lm_tensor x = random_matrix(rows, cols, i > 0);
        set(x, rows - 1, cols - 1, last_entries[i]);
        lm_svd_job vectors = svd(x, lm_min(3, lm_min(rows, cols)));
        expect_diagonal(vectors.left, 1);
        expect_diagonal(vectors.right, 1);
        lm_qr_job factors = qr(x);
        expect_diagonal(factors.q, 1);
        expect_diagonal(factors.r, 0);
        expect_diagonal(factors.r_inverse, 0);
    }
}

static void the_ends_of_the_range_give_finite_results(int64_t rows, int64_t cols) {
    for (int huge = 0; huge < 2; huge++) {
        lm_tensor x = random_matrix(rows, cols, huge ? FLT_MAX : 2 * FLT_TRUE_MIN);
        svd(x, lm_min(rows, cols));
        qr(x);
    }
    lm_tensor triangle = matrix(rows, cols); /* its inverse overflows even fp64 */
    FOR_EACH(r, c, triangle)
        set(triangle, r, c, r == c ? 1e-30 : (r < c) == (rows >= cols) ? 1e30 : 0);
    svd(triangle, lm_min(rows, cols));
    qr(triangle);
}

static void q_r_is_x_and_r_has_its_inverse(int64_t rows, int64_t cols) {
    static const double scales[] = {1, 1e-30, 1e30};
    for (int scale = 0; scale < LM_COUNT_OF(scales); scale++) {
        lm_qr_job job = qr(random_matrix(rows, cols, scales[scale]));
        expect_q_r_to_be_x(job);
        expect_inverse(job, -1);
        device.qr(&device, &(lm_qr_job){.q = job.x, .x = job.x, .transposed = job.transposed}, workspace(job.x, 0, 1));
        expect_same_bits(job.x, job.q);
    }
}

static void a_dependent_vector_is_left_out_of_the_inverse(int64_t rows, int64_t cols) {
    if (lm_min(rows, cols) == 1) return;
    lm_tensor x = random_matrix(rows, cols, 1);
    FOR_EACH(r, c, x)
        if ((rows < cols ? r : c) == 4) set(x, r, c, rows < cols ? get(x, 1, c) : get(x, r, 1));
    lm_qr_job job = qr(x);
    expect_q_r_to_be_x(job);
    expect_inverse(job, 4);
}

/* The matrices are large enough for LAPACK's blocked forms. */
static void bits_depend_on_neither_the_threads_nor_the_workspace(void **state) {
    (void)state;
    enum { JOBS = 5, K = 40, RUNS = 4 };
    static const int threads[RUNS] = {1, 2, 7, 3}, jobs_with_room[RUNS] = {1, JOBS, JOBS, 1};
    lm_svd_job jobs[RUNS][JOBS];
    lm_qr_job factors[RUNS];
    for (int run = 0; run < RUNS; run++) {
        assert_true(lm_cpu_open(&device, &ALONE, threads[run], lm_cpu_vector_level()));
        for (int i = 0; i < JOBS; i++) {
            lm_tensor x = i % 2 ? random_matrix(150 - i, 270, 1) : random_matrix(270 - i, 150, 1);
            jobs[run][i] = (lm_svd_job){matrix(x.rows, K), matrix(K, x.cols), x};
        }
        device.singular_vectors(&device, jobs[run], JOBS, workspace(jobs[run][0].x, K, jobs_with_room[run]));
        factors[run] = qr(jobs[run][0].x);
        device.close(&device);
        for (int i = 0; i < JOBS; i++) {
            expect_orthonormal(jobs[run][i].left, true);
            expect_orthonormal(jobs[run][i].right, false);
            expect_same_bits(jobs[run][i].left, jobs[0][i].left);
            expect_same_bits(jobs[run][i].right, jobs[0][i].right);
        }
        expect_same_bits(factors[run].q, factors[0].q);
        expect_same_bits(factors[run].r_inverse, factors[0].r_inverse);
    }
    release_all();
}

/* Runs the eigendecomposition with the checks that hold for every x. */
static lm_eigh_job eigh(lm_tensor x) {
    lm_eigh_job job = {.vectors = matrix(x.rows, x.rows), .values = matrix(1, x.rows), .x = x};
    device.eigh(&device, &job, 1, bytes_at_odd_address(device.eigh_bytes(&device, x.rows, 1)));
    expect_orthonormal(job.vectors, true);
    expect_sign_rule(job.vectors, true);
    expect_finite(job.values);
    expect_untouched_padding(job.values);
    for (int64_t i = 1; i < x.rows; i++)
        assert_true(get(job.values, 0, i - 1) >= get(job.values, 0, i));
    return job;
}

/* The lower triangle of vectors diag(values) vectors^T is x's. A subnormal eigenvalue is rounded more coarsely. */
static void expect_eigenpairs_to_give_x(lm_eigh_job job) {
    double largest = fmax(get(job.values, 0, 0), -get(job.values, 0, job.x.rows - 1));
    FOR_EACH(r, c, job.x) {
        if (c > r) continue;
        double sum = 0;
        for (int64_t i = 0; i < job.x.rows; i++)
            sum += get(job.vectors, r, i) * get(job.values, 0, i) * get(job.vectors, c, i);
        expect_near(sum, get(job.x, r, c), ROUNDED * largest + FLT_TRUE_MIN);
    }
}

/* These fall from 0.5 through 0 towards -0.5, so their order is not that of their magnitudes. */
static double indefinite(int64_t i) {
    return falling(i) - 0.5;
}

static void expect_eigenpairs(int64_t side, double scale, double (*value)(int64_t i), int64_t count,
                              int64_t multiplicity) {
    lm_eigh_job job = eigh(with_values(side, side, scale, value));
    expect_eigenpairs_to_give_x(job);
    for (int64_t i = 0; i < side; i++)
        expect_near(get(job.values, 0, i), scale * value(i), ROUNDED * scale);
    for (int64_t i = 0; i < lm_min(count, side); i++) {
        int64_t first = i - i % multiplicity, last = first + multiplicity - 1;
        expect_in_span(job.vectors, true, i, first, last, ROUNDED / (value(last) - value(last + 1)));
    }
}

static void eigenpairs_of_either_sign_are_found_at_any_scale(int64_t side) {
    static const double scales[] = {1, 1e-33, 1e38};
    for (int scale = 0; scale < LM_COUNT_OF(scales); scale++)
        expect_eigenpairs(side, scales[scale], indefinite, 12, 1);
}

static void repeated_and_zero_eigenvalues_give_their_span(int64_t side) {
    expect_eigenpairs(side, 1, in_fours, 8, 4);
    expect_eigenpairs(side, 1, only_the_first, 1, 1);
    lm_tensor x = matrix(side, side);
    for (int kind = 0; kind < 3; kind++) { /* A constant, the identity and the reversal repeat theirs exactly. */
        FOR_EACH(r, c, x)
            set(x, r, c, kind == 0 ? -1 : c == (kind == 1 ? r : side - 1 - r));
        expect_eigenpairs_to_give_x(eigh(x));
    }
}

static void eigh_reads_only_the_lower_triangle_and_works_in_place(int64_t side) {
    lm_tensor x = random_matrix(side, side, 1);
    lm_eigh_job job = eigh(x);
    expect_eigenpairs_to_give_x(job);
    FOR_EACH(r, c, x)
        if (c > r) set(x, r, c, c % 2 ? NAN : INFINITY);
    device.eigh(&device, &(lm_eigh_job){.vectors = x, .x = x}, 1,
                bytes_at_odd_address(device.eigh_bytes(&device, side, 1)));
    expect_same_bits(x, job.vectors);
}

static void eigh_of_zeros_or_what_is_not_finite_is_the_identity(int64_t side) {
    static const double corners[] = {0, NAN, INFINITY, -INFINITY};
    for (int i = 0; i < LM_COUNT_OF(corners); i++) {
        lm_tensor x = random_matrix(side, side, i > 0);
        set(x, 0, side - 1, 1);
        set(x, side - 1, 0, corners[i]);
        lm_eigh_job job = eigh(x);
        expect_diagonal(job.vectors, 1);
        expect_diagonal(job.values, 0);
    }
}

static void eigenvalues_may_be_subnormal_and_saturate_beyond_fp32(int64_t side) {
    expect_eigenpairs_to_give_x(eigh(random_matrix(side, side, 1e-41)));
    lm_tensor x = matrix(side, side);
    for (int sign = -1; sign <= 1; sign += 2) {
        FOR_EACH(r, c, x)
            set(x, r, c, sign * (double)FLT_MAX);
        lm_eigh_job job = eigh(x);
        int64_t i = sign > 0 ? 0 : side - 1;
        expect_near(get(job.values, 0, i), sign * (double)FLT_MAX, 0);
        expect_near(get(job.vectors, 0, i), 1 / sqrt((double)side), ROUNDED);
    }
}

/* Each job of a call has the bits that it has alone on one thread. */
static void eigh_depends_on_neither_the_threads_nor_the_workspace(void **state) {
    (void)state;
    enum { JOBS = 5, SIDE = 150, RUNS = 3 };
    static const int threads[RUNS] = {2, 7, 3}, jobs_with_room[RUNS] = {JOBS, JOBS, 1};
    lm_eigh_job alone[JOBS], jobs[JOBS];
    assert_true(lm_cpu_open(&device, &ALONE, 1, lm_cpu_vector_level()));
    for (int i = 0; i < JOBS; i++)
        alone[i] = eigh(random_matrix(SIDE - 13 * ((i + 2) % JOBS), SIDE - 13 * ((i + 2) % JOBS), 1));
    device.close(&device);
    for (int run = 0; run < RUNS; run++) {
        assert_true(lm_cpu_open(&device, &ALONE, threads[run], lm_cpu_vector_level()));
        for (int i = 0; i < JOBS; i++) {
            lm_tensor x = alone[i].x;
            jobs[i] = (lm_eigh_job){.vectors = matrix(x.rows, x.rows), .values = matrix(1, x.rows), .x = x};
        }
        device.eigh(&device, jobs, JOBS, bytes_at_odd_address(device.eigh_bytes(&device, SIDE, jobs_with_room[run])));
        device.close(&device);
        for (int i = 0; i < JOBS; i++) {
            expect_same_bits(jobs[i].vectors, alone[i].vectors);
            expect_same_bits(jobs[i].values, alone[i].values);
        }
    }
    release_all();
}

#define EVERYWHERE(check)                                                                                              \
    {                                                                                                                  \
#check, on_every_shape_and_device, .initial_state = &(shape_check) {                                           \
            check                                                                                                      \
        }                                                                                                              \
    }

#define ON_EVERY_SIDE(check)                                                                                           \
    {                                                                                                                  \
#check, on_every_side_and_device, .initial_state = &(side_check) {                                             \
            check                                                                                                      \
        }                                                                                                              \
    }

int main(void) {
    const struct CMUnitTest tests[] = {
        EVERYWHERE(the_leading_vectors_are_found_at_any_scale),
        EVERYWHERE(small_singular_values_keep_their_vectors),
        EVERYWHERE(repeated_singular_values_give_their_span),
        EVERYWHERE(rank_one_still_gives_orthonormal_vectors),
        EVERYWHERE(scattered_ones_are_made_diagonal),
        EVERYWHERE(zeros_and_what_is_not_finite_give_unit_vectors),
        EVERYWHERE(the_ends_of_the_range_give_finite_results),
        EVERYWHERE(q_r_is_x_and_r_has_its_inverse),
        EVERYWHERE(a_dependent_vector_is_left_out_of_the_inverse),
        cmocka_unit_test(bits_depend_on_neither_the_threads_nor_the_workspace),
        ON_EVERY_SIDE(eigenpairs_of_either_sign_are_found_at_any_scale),
        ON_EVERY_SIDE(repeated_and_zero_eigenvalues_give_their_span),
        ON_EVERY_SIDE(eigh_reads_only_the_lower_triangle_and_works_in_place),
        ON_EVERY_SIDE(eigh_of_zeros_or_what_is_not_finite_is_the_identity),
        ON_EVERY_SIDE(eigenvalues_may_be_subnormal_and_saturate_beyond_fp32),
        cmocka_unit_test(eigh_depends_on_neither_the_threads_nor_the_workspace),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
