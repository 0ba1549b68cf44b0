#include "tests/support/testing.h"

#include <math.h>

#include "common/self_test/cases.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/vector/row_kernels.h"

static const lm_comm ALONE = {.world_size = 1, .local_world_size = 1, .cores = 1};

enum { MAX_CASES = 256 };
static lm_device reference;
static lm_bench reference_results[LM_F16 + 1][MAX_CASES];

/* The reference loops take most of the time, so they run once. */
static double case_error(int index, lm_dtype dtype, lm_device *device, lm_device *expected) {
    const lm_case *c = lm_case_at(index);
    if (expected != &reference) return lm_case_error(c, dtype, device, expected);
    assert_true(index < MAX_CASES);
    lm_bench got = lm_case_result(c, dtype, device), *wanted = &reference_results[dtype][index];
    if (wanted->count == 0) *wanted = lm_case_result(c, dtype, &reference);
    double error = lm_case_result_error(c, &got, wanted);
    lm_case_result_free(&got);
    return error;
}

/* Over every compute type, and the cases whose names start with `prefix`. */
static int failing_cases(const char *prefix, lm_device *device, lm_device *expected, double limit, bool report) {
    int failures = 0;
    for (lm_dtype dtype = LM_F32; dtype <= LM_F16; dtype++)
        for (int i = 0; lm_case_at(i); i++) {
            const lm_case *c = lm_case_at(i);
            if (strncmp(c->name, prefix, strlen(prefix)) != 0 || (c->fp32_only && dtype != LM_F32)) continue;
            double error = case_error(i, dtype, device, expected);
            if (error <= limit) continue;
            if (report)
                print_error("%s in %s on %s: %g times the tolerance\n", c->name, lm_float_dtype_names[dtype],
                            device->description, error);
            failures++;
        }
    return failures;
}

static void check_level(lm_vector_level level, int threads) {
    if (level > lm_cpu_vector_level()) skip();
    lm_device device;
    assert_true(lm_cpu_open(&device, &ALONE, threads, level));
    assert_int_equal(failing_cases("", &device, &reference, 1, true), 0);
    device.close(&device);
}

static void baseline_agrees_with_the_reference(void **state) {
    (void)state;
    check_level(LM_VECTORS_BASELINE, 1);
}

static void avx2_agrees_with_the_reference(void **state) {
    (void)state;
    check_level(LM_VECTORS_AVX2, 3);
}

static void avx512_agrees_with_the_reference(void **state) {
    (void)state;
    check_level(LM_VECTORS_AVX512, 2);
}

static void bf16_instructions_agree_with_the_reference(void **state) {
    (void)state;
    check_level(LM_VECTORS_AVX512_BF16, 2);
}

static void a_grid_of_threads_agrees_and_repeats_its_bits(void **state) {
    (void)state;
    check_level(lm_cpu_vector_level(), 6);
    lm_device device;
    assert_true(lm_cpu_open(&device, &ALONE, 6, lm_cpu_vector_level()));
    assert_int_equal(failing_cases("", &device, &device, 0, true), 0);
    device.close(&device);
}

static lm_device sound;
static enum { WRONG_VALUE, NOT_A_NUMBER, OVERRUN, ONE_ULP, TWO_ULPS } planted;
static int faults_planted;

static void *largest_element(lm_tensor x) {
    void *largest = x.data;
    for (int64_t r = 0; r < x.rows; r++)
        for (int64_t c = 0; c < x.cols; c++)
            if (fabs(lm_host_get(x.data, x.dtype, r * x.stride + c)) > fabs(lm_host_get(largest, x.dtype, 0)))
                largest = lm_element(x, r, c);
    return largest;
}

/* The faults of a few units in the last place are for 16-bit types, and go towards zero as truncation does. */
static void faulty_swiglu(lm_device *device, lm_tensor y, lm_tensor gate_up) {
    sound.swiglu(device, y, gate_up);
    if (planted >= ONE_ULP && y.dtype == LM_F32) return;
    void *last = lm_element(y, y.rows - 1, y.cols - 1);
    if (planted >= ONE_ULP)
        *(uint16_t *)largest_element(y) -= planted == ONE_ULP ? 1 : 2;
    else
        lm_host_set(last, y.dtype, planted == OVERRUN,
                    planted == NOT_A_NUMBER ? NAN : lm_host_get(last, y.dtype, 0) * 1.03125 + 1);
    faults_planted++;
}

static void planted_faults_are_caught(void **state) {
    (void)state;
    assert_true(lm_cpu_open(&sound, &ALONE, 1, lm_cpu_vector_level()));
    lm_device faulty = sound;
    faulty.swiglu = faulty_swiglu;
    for (planted = WRONG_VALUE; planted <= TWO_ULPS; planted++) {
        faults_planted = 0;
        double limit = planted == ONE_ULP ? 0 : 1; /* within tolerance, but not when bits must repeat */
        int caught = failing_cases("swiglu", &faulty, &sound, limit, false);
        assert_true(caught > 0);
        assert_int_equal(caught, faults_planted);
    }
    sound.close(&sound);
}

static void truncating_adam(lm_device *device, const lm_adam_job *jobs, int64_t count) {
    sound.adam(device, jobs, count);
    for (const lm_adam_job *job = jobs; job < jobs + count; job++)
        for (int64_t r = 0; job->rounded.dtype == LM_BF16 && r < job->weight.rows; r++)
            for (int64_t c = 0; c < job->weight.cols; c++)
                *(uint16_t *)lm_element(job->rounded, r, c) =
                    lm_f32_bits(*(float *)lm_element(job->weight, r, c)) >> 16;
}

static void truncating_in_place_of_rounding_is_caught(void **state) {
    (void)state;
    assert_true(lm_cpu_open(&sound, &ALONE, 1, lm_cpu_vector_level()));
    lm_device faulty = sound;
    faulty.adam = truncating_adam;
    assert_int_equal(failing_cases("adam", &faulty, &sound, 1, false), 2);
    sound.close(&sound);
}

static void the_vector_exponential_is_within_two_ulps(void **state) {
    (void)state;
    for (int i = -87000; i <= 88000; i += 7) {
        float x = (float)i / 1000;
        expect_near(lm_row_kernels_baseline_f32.exp_sum(NULL, &x, 0, 1) / exp((double)x), 1, 0x1p-22);
    }
    float special[] = {-INFINITY, NAN};
    assert_true(lm_row_kernels_baseline_f32.exp_sum(NULL, special, 0, 1) == 0);
    assert_true(isnan(lm_row_kernels_baseline_f32.exp_sum(NULL, special, 0, 2)));
}

static void normal_draws_have_the_right_moments(void **state) {
    (void)state;
    enum { COUNT = 200000 };
    static float x[COUNT];
    reference.fill_normal(&reference, (lm_tensor){x, LM_F32, 1, COUNT, COUNT}, 5, 1);
    double mean = 0, variance = 0, fourth = 0, neighbours = 0;
    for (int i = 0; i < COUNT; i++) {
        mean += x[i] / (double)COUNT;
        variance += pow(x[i], 2) / COUNT;
        fourth += pow(x[i], 4) / COUNT;
        neighbours += x[i] * x[(i + 1) % COUNT] / (double)COUNT;
    }
    expect_near(mean, 0, 0.01);
    expect_near(variance, 1, 0.015);
    expect_near(fourth, 3, 0.1);
    expect_near(neighbours, 0, 0.01);
}

enum { ROUNDED_ROWS = 200, ROUNDED_COLS = 1001, ROUNDINGS = ROUNDED_ROWS * ROUNDED_COLS };

/* Rounds a tensor that is one value throughout, in calls of `rows` rows. */
static void round_all(uint16_t *rounded, uint32_t bits, uint64_t key, int64_t first, int64_t rows) {
    static float values[ROUNDINGS];
    lm_tensor x = {values, LM_F32, ROUNDED_ROWS, ROUNDED_COLS, ROUNDED_COLS}, y = x;
    y.data = rounded, y.dtype = LM_BF16;
    for (int i = 0; i < ROUNDINGS; i++)
        values[i] = lm_f32_from_bits(bits);
    assert_true(lm_cpu_open(&sound, &ALONE, 2, lm_cpu_vector_level()));
    for (int64_t r = 0; r < ROUNDED_ROWS; r += rows) {
        lm_rounding rounding = {true, key, first + r * ROUNDED_COLS};
        lm_formula copy = lm_copy_formula(lm_rows(y, r, rows), lm_rows(x, r, rows), rounding);
        sound.compute(&sound, &copy, 1);
    }
    sound.close(&sound);
}

static void rounding_at_random_is_unbiased(void **state) {
    (void)state;
    static const uint32_t values[] = {0x3f800100, 0x3f804000, 0xbfffc123, 0x00008000, 0x7f7eff00};
    static uint16_t rounded[ROUNDINGS];
    for (size_t v = 0; v < sizeof values / sizeof *values; v++) {
        double wanted = (values[v] & 0xffff) / 65536.0, ups = 0;
        round_all(rounded, values[v], v, 0, ROUNDED_ROWS);
        for (int i = 0; i < ROUNDINGS; i++) {
            assert_in_range(rounded[i], values[v] >> 16, (values[v] >> 16) + 1);
            ups += rounded[i] - (values[v] >> 16);
        }
        expect_near(ups / ROUNDINGS, wanted, 4 * sqrt(wanted * (1 - wanted) / ROUNDINGS));
    }
}

static void roundings_depend_on_the_key_and_the_draw_alone(void **state) {
    (void)state;
    const uint32_t halfway = 0x3f808000;
    const int64_t first = ((int64_t)1 << 32) - 5000;
    static uint16_t whole[ROUNDINGS], other[ROUNDINGS];
    round_all(whole, halfway, 7, first, ROUNDED_ROWS);
    round_all(other, halfway, 7, first, 8);
    assert_memory_equal(whole, other, sizeof whole);
    const int64_t others[][2] = {{8, first}, {7, first + 1}, {7, first + ROUNDED_COLS}, {7, first + (1ll << 32)}};
    for (size_t k = 0; k < sizeof others / sizeof *others; k++) {
        double alike = 0;
        round_all(other, halfway, (uint64_t)others[k][0], others[k][1], ROUNDED_ROWS);
        for (int i = 0; i < ROUNDINGS; i++)
            alike += whole[i] == other[i];
        expect_near(alike / ROUNDINGS, 0.5, 2 / sqrt(ROUNDINGS));
    }
}

static void rounding_at_random_keeps_exact_and_special_values(void **state) {
    (void)state;
    static const uint32_t pairs[][2] = {{0x00000000, 0x0000}, {0x80000000, 0x8000}, {0x3f810000, 0x3f81},
                                        {0x00010000, 0x0001}, {0x7f800000, 0x7f80}, {0xff800000, 0xff80},
                                        {0x7f7fffff, 0x7f7f}, {0xff7f8000, 0xff7f}, {0x7f800001, 0x7fc0},
                                        {0x7fffffff, 0x7fff}, {0xffffffff, 0xffff}};
    static uint16_t rounded[ROUNDINGS];
    for (size_t k = 0; k < sizeof pairs / sizeof *pairs; k++) {
        round_all(rounded, pairs[k][0], k, 0, ROUNDED_ROWS);
        for (int i = 0; i < ROUNDINGS; i++)
            assert_int_equal(rounded[i], pairs[k][1]);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(baseline_agrees_with_the_reference),
        cmocka_unit_test(avx2_agrees_with_the_reference),
        cmocka_unit_test(avx512_agrees_with_the_reference),
        cmocka_unit_test(bf16_instructions_agree_with_the_reference),
        cmocka_unit_test(a_grid_of_threads_agrees_and_repeats_its_bits),
        cmocka_unit_test(planted_faults_are_caught),
        cmocka_unit_test(truncating_in_place_of_rounding_is_caught),
        cmocka_unit_test(the_vector_exponential_is_within_two_ulps),
        cmocka_unit_test(normal_draws_have_the_right_moments),
        cmocka_unit_test(rounding_at_random_is_unbiased),
        cmocka_unit_test(roundings_depend_on_the_key_and_the_draw_alone),
        cmocka_unit_test(rounding_at_random_keeps_exact_and_special_values),
    };
    lm_reference_open(&reference, &ALONE);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
