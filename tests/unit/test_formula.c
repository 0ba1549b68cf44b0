/* The language of kernels/formula.h, against values worked out by hand. The operation cases compare the devices. */
#include "tests/support/testing.h"

#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base/memory.h"
#include "kernels/cpu/cpu.h"

static const lm_ranks ALONE = {.count = 1, .node_count = 1, .cores = 1};

static lm_device device;

#define MATRIX(rows, cols, ...) ((lm_tensor){(float[(rows) * (cols)]){__VA_ARGS__}, LM_F32, rows, cols, cols})

static void expect_values(lm_tensor got, lm_tensor wanted) {
    assert_memory_equal(got.data, wanted.data, wanted.rows * wanted.cols * sizeof(float));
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
        {"y = 1 * a * 1 / 1 + 1 / a", 2.5f},
        {"y = 2.5e-1 * c + .5", -0.5f},
        {" t_1=a*b ;\n t_1 = t_1 + 1;y=t_1*t_1; ", 49},
        {"y = a; y = y * y; y = y + b", 7},
    };
    for (int i = 0; i < LM_COUNT_OF(sums); i++) {
        lm_tensor y = MATRIX(1, 1, NAN), a = MATRIX(1, 1, 2), b = MATRIX(1, 1, 3), c = MATRIX(1, 1, -4);
        const lm_operand *operands[] = {
            LM_OPERANDS(y, a, b, c),
            (lm_operand[]){lm_tensor_operand("y", y),
                           lm_number_operand("a", 2),
                           lm_number_operand("b", 3),
                           lm_number_operand("c", -4),
                           {NULL}},
        };
        for (int k = 0; k < LM_COUNT_OF(operands); k++) {
            device.fill(&device, y, NAN);
            lm_compute(&device, sums[i].text, operands[k]);
            if (*(float *)y.data != sums[i].value) fail_msg("%s gives %g", sums[i].text, *(float *)y.data);
        }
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

static void expect_mistake(const char *text, const char *line) {
    lm_tensor x = MATRIX(2, 3, 0), turned = MATRIX(3, 2, 0), row = MATRIX(1, 3, 0), absent = {0};
    lm_tensor codes = {x.data, LM_U8, 2, 3, 3};
    double lr = 1;
    lm_formula formula;
    const char *found = lm_formula_compile(&formula, text, LM_OPERANDS(x, turned, row, absent, codes, lr));
    assert_string_equal(found ? found : text, line);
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
    expect_mistake("x = exp(x)", "exp is not a function; there are sqrt, abs, sign, tanh, min and max");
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
    lm_formula formula;
    assert_string_equal(lm_formula_compile(&formula, "x = 1", LM_OPERANDS(x, x, x, x, x, x, x, x, x, x, x)),
                        "it has more than 10 tensors; split it");
}

static void a_wrong_formula_ends_the_program_with_one_line(void **state) {
    (void)state;
    int ends[2], status;
    char said[200] = {0};
    assert_int_equal(pipe(ends), 0);
    pid_t child = fork();
    if (child == 0) {
        lm_tensor x = MATRIX(1, 1, 0);
        setrlimit(RLIMIT_CORE, &(struct rlimit){0});
        dup2(ends[1], STDERR_FILENO);
        LM_COMPUTE(&device, "x = lr * x", x);
        _exit(0);
    }
    close(ends[1]);
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_true(WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT && read(ends[0], said, sizeof said - 1) > 0);
    assert_string_equal(said, "the formula \"x = lr * x\" is wrong: lr is read, but is neither given nor assigned\n");
    close(ends[0]);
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
        cmocka_unit_test(a_wrong_formula_ends_the_program_with_one_line),
    };
    if (!lm_cpu_open(&device, &ALONE, 1, lm_cpu_vector_level())) return 1;
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    device.close(&device);
    return failures;
}
