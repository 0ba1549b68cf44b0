/* The language of kernels/formula.h, against values worked out by hand. The operation cases compare the devices. */
#include "tests/support/testing.h"

#include <math.h>
#include <stdio.h>

#include "common/base/memory.h"
#include "kernels/cpu/cpu.h"

static const lm_comm ALONE = {.world_size = 1, .local_world_size = 1, .cores = 1};

static lm_device device;

#define MATRIX(rows, cols, ...) ((lm_tensor){(float[(rows) * (cols)]){__VA_ARGS__}, LM_F32, rows, cols, cols})

static void expect_values(lm_tensor got, lm_tensor wanted) {
    assert_memory_equal(got.data, wanted.data, wanted.rows * wanted.cols * sizeof(float));
}

static float with_numbers(const char *text) {
    lm_tensor y = MATRIX(1, 1, NAN);
    double a = 2, b = 3, c = -4;
    LM_COMPUTE(&device, text, y, a, b, c);
    return *(float *)y.data;
}

/* Once with tensors, which the device works on, and once with numbers, which the compiler does. */
static void operators_bind_as_in_c(void **state) {
    (void)state;
    static const struct {
        const char *text;
        float value; /* with a = 2, b = 3 and c = -4 */
    } sums[] = {
        {"y = a + b * c", -10},
        {"y = (a + b) * c", -20},
        {"y = a - b - c", 3},
        {"y = b / a / c", -0.375f},
        {"y = b / a * c", -6},
        {"y = -a + b", 1},
        {"y = a * -b - -c", -10},
        {"y = a + 2 > b", 1},
        {"y = (a < b) + 2 * (b < a) + 4 * (a < a) + 8 * (a <= a) + 16 * (b <= a)", 9},
        {"y = (a > b) + 2 * (b > a) + 4 * (a > a) + 8 * (a >= a) + 16 * (a >= b)", 10},
        {"y = (a == b) + 2 * (a * a == -c)", 2},
        {"y = a < b ? a : b + c", 2},
        {"y = a > b ? a : c < 0 ? b : c", 3},
        {"y = a ? a - 2 ? 5 : 6 : 7", 6},
        {"y = sqrt(abs(c)) + 10 * sign(c) + 100 * sign(b) + 1000 * sign(a - 2)", 92},
        {"y = min(a, b) - 10 * max(c, min(b, 7))", -28},
        {"y = tanh(100 * c) + tanh(a - 2)", -1},
        {"y = pow(a, b) + pow(c, 2) + pow(-c, 0.5) + pow(c, b)", -38},
        {"y = exp(a - 2) + log(b - a) + (abs(log(exp(b)) - b) < 1e-6)", 2},
        {"y = 1 * a * 1 / 1 + 1 / a", 2.5f},
        {"y = 2.5e-1 * c + .5", -0.5f},
        {" t_1=a*b ;\n t_1 = t_1 + 1;y=t_1*t_1; ", 49},
        {"y = a; y = y * y; y = y + b", 7},
    };
    for (int i = 0; i < LM_COUNT_OF(sums); i++) {
        lm_tensor y = MATRIX(1, 1, NAN), a = MATRIX(1, 1, 2), b = MATRIX(1, 1, 3), c = MATRIX(1, 1, -4);
        LM_COMPUTE(&device, sums[i].text, y, a, b, c);
        float of_tensors = *(float *)y.data, of_numbers = with_numbers(sums[i].text);
        if (of_tensors != sums[i].value || of_numbers != sums[i].value)
            fail_msg("%s gives %g and %g", sums[i].text, of_tensors, of_numbers);
    }
}

static void numbers_are_combined_in_fp64(void **state) {
    (void)state;
    lm_tensor y = MATRIX(1, 1, 1);
    double beta = 1 - 0x1p-40;
    int64_t count = 3;
    bool nesterov = false;
    LM_COMPUTE(&device, "y = (1 - beta) * (nesterov ? 1 : count) * y", y, beta, count, nesterov);
    expect_values(y, MATRIX(1, 1, 0x3p-40f));
}

static void rows_columns_and_single_values_are_repeated(void **state) {
    (void)state;
    lm_tensor y = MATRIX(2, 3, 1, 2, 3, 4, 5, 6), row = MATRIX(1, 3, 10, 20, 30), column = MATRIX(2, 1, 100, 200);
    lm_tensor one = MATRIX(1, 1, 1000);
    LM_COMPUTE(&device, "y = y + row + column + one", y, row, column, one);
    expect_values(y, MATRIX(2, 3, 1111, 1122, 1133, 1214, 1225, 1236));
}

static void tensors_are_read_before_any_is_written(void **state) {
    (void)state;
    lm_tensor x = MATRIX(1, 2, 1, 2), y = MATRIX(1, 2, 0), same = x;
    LM_COMPUTE(&device, "x = 10 * x; y = same + x", x, y, same);
    expect_values(y, MATRIX(1, 2, 11, 22));
}

static void a_result_is_rounded_only_where_it_is_stored(void **state) {
    (void)state;
    uint16_t bits = 0;
    lm_tensor x = MATRIX(1, 1, 1 + 0x1p-10f), rounded = {&bits, LM_BF16, 1, 1, 1};
    LM_COMPUTE(&device, "rounded = x; x = rounded - 1", x, rounded);
    assert_int_equal(bits, lm_f32_to_bf16(1));
    expect_values(x, MATRIX(1, 1, 0x1p-10f));
}

static void absent_tensors_are_not_written_and_need_not_be_read(void **state) {
    (void)state;
    lm_tensor x = MATRIX(1, 2, 1, 2), absent = {0}, unused = {0};
    bool has_it = false;
    LM_COMPUTE(&device, "absent = 2 * x; x = absent + (has_it ? unused : 1)", x, absent, unused, has_it);
    LM_COMPUTE(&device, "absent = x", x, absent);
    expect_values(x, MATRIX(1, 2, 3, 5));
}

static void nan_passes_through_arithmetic_and_fails_comparisons(void **state) {
    (void)state;
    lm_tensor x = MATRIX(1, 1, NAN), y = MATRIX(1, 1, 0), z = MATRIX(1, 1, NAN);
    LM_COMPUTE(&device, "y = tanh(sqrt(abs(0 * x))); z = x == x ? x : 7 + (x < 0) + (x >= 0) + sign(x)", x, y, z);
    assert_true(isnan(*(float *)y.data));
    expect_values(z, MATRIX(1, 1, 7));
}

static void expect_failure(const char *mistake) {
    const char *line = device.failure ? device.failure : "none";
    device.failure = NULL;
    if (!strstr(line, "test_formula.c:") || !strstr(line, mistake)) fail_msg("\"%s\" lacks \"%s\"", line, mistake);
}

static void expect_mistake(const char *text, const char *line) {
    lm_tensor x = MATRIX(2, 3, 0), turned = MATRIX(3, 2, 0), row = MATRIX(1, 3, 0), absent = {0};
    lm_tensor codes = {x.data, LM_U8, 2, 3, 3};
    double lr = 1;
    LM_COMPUTE(&device, text, x, turned, row, absent, codes, lr);
    expect_failure(line);
}

static void a_mistake_is_named_with_its_place(void **state) {
    (void)state;
    expect_mistake("", "a name is missing at the end");
    expect_mistake("x = x +", "a name is missing at the end");
    expect_mistake("x = x ** 2", "a name is missing before \"* 2\"");
    expect_mistake("x -= lr", "'=' is missing before \"-= lr\"");
    expect_mistake("x = (x + 1; x = 2", "')' is missing before \"; x = 2\"");
    expect_mistake("x = min(x)", "',' is missing before \")\"");
    expect_mistake("x = sqrt(x, 2)", "')' is missing before \", 2)\"");
    expect_mistake("x = x ? 1", "':' is missing at the end");
    expect_mistake("x = 2 x", "an operator or ';' is missing before \"x\"");
    expect_mistake("x = 0 < x < 1", "an operator or ';' is missing before \"< 1\"");
    expect_mistake("x = cos(x)", "cos is not a function; there are sqrt, abs, sign, tanh, exp, log, pow, min and max");
    expect_mistake("x = l * x", "l is read, but is neither given nor assigned");
    expect_mistake("xx = x - lr", "xx is assigned, but is neither a given tensor nor read");
    expect_mistake("x = lr * x; lr = lr / 2", "lr is assigned, but is neither a given tensor nor read");
    expect_mistake("x = absent", "absent is read, but is absent");
    expect_mistake("x = codes", "codes is not fp32, bf16 or fp16");
    expect_mistake("x = turned", "turned is [3, 2], but the result is [2, 3]");
    expect_mistake("row = x", "x is [2, 3], but the result is [1, 3]");
    expect_mistake("x = 1; row = 2", "row is [1, 3], but the result is [2, 3]");
}

/* "x = ", then `opening` with each number from 2, then x, then as many of `closing`. */
static void expect_too_large(int count, const char *opening, const char *closing, const char *line) {
    char text[1000] = "x = ";
    for (int i = 0; i <= 2 * count; i++)
        snprintf(text + strlen(text), sizeof text - strlen(text),
                 i < count    ? opening
                 : i == count ? "x"
                              : closing,
                 i + 2);
    expect_mistake(text, line);
}

static void a_formula_past_a_limit_is_refused(void **state) {
    (void)state;
    expect_too_large(63, "x + ", "", "it has more than 64 operations; split it");
    expect_too_large(25, "%d * x + ", "", "it has more than 24 numbers; split it");
    expect_too_large(20, "x * x + (", ")", "it holds more than 20 values at once; split it");
    expect_too_large(27, "1; t%d = ", "", "it has more than 32 names; split it");
    lm_tensor x = MATRIX(1, 1, 0);
    const char *text = "x = 1";
    LM_COMPUTE(&device, text, x, x, x, x, x, x, x, x, x, x, x);
    expect_failure("it has more than 10 tensors; split it");
    expect_too_large(65, "%d + ", "", "it has more than 64 literals; split it");
    expect_too_large(255, "lr+", "", "it has more than 255 terms; split it");
}

static void a_wrong_formula_is_found_without_running_it(void **state) {
    lm_tensor x = MATRIX(1, 1, 0);
    if (!state) LM_COMPUTE(&device, "x = never_given * x", x);
    assert_null(device.failure);
    device.failure = lm_formulas_check();
    expect_failure("never_given is read, but is neither given nor assigned");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(operators_bind_as_in_c),
        cmocka_unit_test(numbers_are_combined_in_fp64),
        cmocka_unit_test(rows_columns_and_single_values_are_repeated),
        cmocka_unit_test(tensors_are_read_before_any_is_written),
        cmocka_unit_test(a_result_is_rounded_only_where_it_is_stored),
        cmocka_unit_test(absent_tensors_are_not_written_and_need_not_be_read),
        cmocka_unit_test(nan_passes_through_arithmetic_and_fails_comparisons),
        cmocka_unit_test(a_mistake_is_named_with_its_place),
        cmocka_unit_test(a_formula_past_a_limit_is_refused),
        cmocka_unit_test(a_wrong_formula_is_found_without_running_it),
    };
    if (!lm_cpu_open(&device, &ALONE, 1, lm_cpu_vector_level())) return 1;
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    device.close(&device);
    return failures;
}
