/* The ways to choose a basis, on matrices whose singular values are known. */
#include "tests/support/testing.h"

#include <math.h>

#include "kernels/cpu/cpu.h"
#include "train/optimizers/parts/projector.h"

static const lm_comm ALONE = {.world_size = 1, .local_world_size = 1, .cores = 1};

enum { ROWS = 150, COLS = 90, RANK = 21 };

typedef struct {
    lm_device device;
    lm_plan plan;
    lm_workspace workspace;
    lm_basis basis;
    lm_sketch sketch;
    lm_basis_scratch scratch;
    lm_tensor x, u, v, reduced, spare;
} fixture;

static void open_fixture(fixture *f, lm_side side) {
    *f = (fixture){.basis = lm_basis_shape(side, ROWS, COLS, RANK)};
    assert_true(lm_cpu_open(&f->device, &ALONE, 1, lm_cpu_vector_level()));
    lm_workspace_open(&f->workspace, &f->device, LM_NO_REPLICAS);
    lm_setup setup = {.plan = &f->plan, .workspace = &f->workspace};
    lm_declare_scratch(&setup, &f->basis.vectors, f->basis.vectors.rows, f->basis.vectors.cols);
    lm_declare_scratch(&setup, &f->x, ROWS, COLS);
    lm_declare_scratch(&setup, &f->u, ROWS, COLS);
    lm_declare_scratch(&setup, &f->v, COLS, COLS);
    lm_declare_scratch(&setup, &f->reduced, side == LM_LEFT ? RANK : ROWS, side == LM_LEFT ? COLS : RANK);
    lm_declare_scratch(&setup, &f->spare, f->reduced.rows, f->reduced.cols);
    lm_sketch_declare(&f->sketch, &setup, f->basis, ROWS, COLS);
    lm_basis_scratch_declare(&f->scratch, &setup, f->basis);
    lm_workspace_reserve_svd(&f->workspace, ROWS, COLS, COLS, 1);
    lm_workspace_reserve_qr(&f->workspace, ROWS, COLS);
    lm_workspace_plan(&f->workspace, &f->plan, lm_workspace_take_scratch_bytes(&f->workspace));
    expect_ok(lm_plan_commit(&f->plan, &f->device, &test_error));
}

static void close_fixture(fixture *f) {
    lm_plan_free(&f->plan);
    lm_workspace_close(&f->workspace);
    f->device.close(&f->device);
}

static float at(fixture *f, lm_tensor x, int64_t row, int64_t col) {
    float value = NAN;
    f->workspace.device->download(f->workspace.device, &value, lm_cols(lm_rows(x, row, 1), col, 1));
    return value;
}

/* Sets x to random singular vectors with these values, and gives the energy of the leading RANK. */
static double compose(fixture *f, double (*value)(int)) {
    double energy = 0;
    f->workspace.device->fill_normal(f->workspace.device, f->u, 1, 1);
    f->workspace.device->fill_normal(f->workspace.device, f->v, 2, 1);
    lm_qr(&f->workspace, (lm_qr_job){.q = f->u, .x = f->u});
    lm_qr(&f->workspace, (lm_qr_job){.q = f->v, .x = f->v});
    for (int i = 0; i < COLS; i++) {
        lm_tensor column = lm_cols(f->u, i, 1);
        double singular_value = value(i);
        LM_COMPUTE(f->workspace.device, "column = singular_value * column", column, singular_value);
        energy += i < RANK ? value(i) * value(i) : 0;
    }
    f->workspace.device->matmul(f->workspace.device, f->x, f->u, f->v, (lm_product){.alpha = 1});
    return energy;
}

static void expect_orthonormal(fixture *f) {
    lm_basis_down(f->basis, f->workspace.device, f->scratch.square, f->basis.vectors, 1);
    for (int i = 0; i < RANK * RANK; i++)
        expect_near(at(f, f->scratch.square, i / RANK, i % RANK), i / RANK == i % RANK, 1e-5);
}

static double captured_energy(fixture *f) {
    double energy = 0;
    lm_basis_down(f->basis, f->workspace.device, f->reduced, f->x, 1);
    for (int64_t i = 0; i < f->reduced.rows * f->reduced.cols; i++)
        energy += pow(at(f, f->reduced, i / f->reduced.cols, i % f->reduced.cols), 2);
    return energy;
}

static double zero(int i) {
    return 0 * i;
}

static double rank_one(int i) {
    return i == 0;
}

static double repeated(int i) {
    return 1 + 0 * i;
}

static double slow_decay(int i) {
    return 1e-12 / sqrt(i + 1);
}

static double fast_decay(int i) {
    return 1e12 * pow(0.5, i);
}

static void a_sketch_is_orthonormal_and_has_99_percent_of_the_energy(void **state) {
    (void)state;
    double (*const spectra[])(int) = {zero, rank_one, repeated, slow_decay, fast_decay, NULL};
    for (lm_side side = LM_LEFT; side <= LM_RIGHT; side++)
        for (int i = 0; spectra[i]; i++) {
            fixture f;
            open_fixture(&f, side);
            double best = compose(&f, spectra[i]);
            lm_basis_sketch(f.basis, &f.sketch, &f.workspace, f.x, 3);
            expect_orthonormal(&f);
            expect_near(captured_energy(&f), best, 0.01 * best);
            close_fixture(&f);
        }
}

/* P is Z's polar factor if it is orthonormal and P^T Z is symmetric and positive definite. */
static void a_random_basis_is_the_polar_factor_of_its_draws(void **state) {
    (void)state;
    for (lm_side side = LM_LEFT; side <= LM_RIGHT; side++) {
        fixture f;
        open_fixture(&f, side);
        lm_basis_randomize(f.basis, &f.scratch, &f.workspace, 4);
        expect_orthonormal(&f);
        f.workspace.device->fill_normal(f.workspace.device, f.scratch.old, 4, 1);
        lm_basis_down(f.basis, f.workspace.device, f.scratch.square, f.scratch.old, 1);
        for (int i = 0; i < RANK; i++) {
            assert_true(at(&f, f.scratch.square, i, i) > 5);
            for (int j = 0; j < i; j++)
                expect_near(at(&f, f.scratch.square, i, j), at(&f, f.scratch.square, j, i), 1e-4);
        }
        close_fixture(&f);
    }
}

static void carrying_equals_going_up_by_the_old_basis_and_down_by_the_new(void **state) {
    (void)state;
    for (lm_side side = LM_LEFT; side <= LM_RIGHT; side++) {
        fixture f;
        open_fixture(&f, side);
        lm_basis old = {side, f.scratch.old};
        lm_basis_randomize(old, &f.scratch, &f.workspace, 5);
        lm_basis_randomize(f.basis, &f.scratch, &f.workspace, 6);
        f.workspace.device->fill_normal(f.workspace.device, f.reduced, 7, 1);
        lm_basis_up(old, f.workspace.device, f.x, f.reduced, 1, 0);
        lm_basis_carry(f.basis, &f.scratch, f.workspace.device, f.reduced, f.spare);
        lm_basis_down(f.basis, f.workspace.device, f.spare, f.x, 1);
        for (int64_t row = 0; row < f.spare.rows; row++)
            for (int64_t col = 0; col < f.spare.cols; col++)
                expect_near(at(&f, f.reduced, row, col), at(&f, f.spare, row, col), 1e-5);
        close_fixture(&f);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_sketch_is_orthonormal_and_has_99_percent_of_the_energy),
        cmocka_unit_test(a_random_basis_is_the_polar_factor_of_its_draws),
        cmocka_unit_test(carrying_equals_going_up_by_the_old_basis_and_down_by_the_new),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
