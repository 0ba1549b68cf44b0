/* The CPU's 16-bit operations round a result once, also where it is too large for a thread's scratch. Shapes of that
 * size are beyond the reference loops, so the model here is the fp32 operation on widened copies. */
#include "tests/support/testing.h"

#include <math.h>
#include <stdlib.h>

#include "common/base/memory.h"
#include "common/self_test/cases.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/scratch.h"
#include "kernels/random.h"

static const lm_comm ALONE = {.world_size = 1, .local_world_size = 1, .cores = 1};

static lm_device cpu, through_fp32;

static void copy(lm_tensor to, lm_tensor from) {
    for (int64_t r = 0; r < to.rows; r++)
        for (int64_t c = 0; c < to.cols; c++)
            lm_host_set(to.data, to.dtype, r * to.stride + c, lm_host_get(from.data, from.dtype, r * from.stride + c));
}

static lm_tensor wide_copy(lm_tensor x) {
    lm_tensor wide = {lm_alloc(x.rows * x.stride, sizeof(float)), LM_F32, x.rows, x.cols, x.stride};
    copy(wide, x);
    return wide;
}

static void copy_back(lm_tensor x, lm_tensor wide) {
    copy(x, wide);
    free(wide.data);
}

static void matmul_in_fp32(lm_device *device, lm_tensor c, lm_tensor a, lm_tensor b, lm_product product) {
    lm_tensor wide_c = wide_copy(c), wide_a = wide_copy(a), wide_b = wide_copy(b);
    cpu.matmul(device, wide_c, wide_a, wide_b, product);
    copy_back(c, wide_c);
    free(wide_a.data);
    free(wide_b.data);
}

static lm_attention_args wide_attention(lm_attention_args a) {
    a.qkv = wide_copy(a.qkv);
    a.out = wide_copy(a.out);
    return a;
}

static void attention_in_fp32(lm_device *device, const lm_attention_args *a) {
    lm_attention_args wide = wide_attention(*a);
    cpu.attention(device, &wide);
    copy_back(a->out, wide.out);
    free(wide.qkv.data);
}

static void attention_backward_in_fp32(lm_device *device, lm_tensor d_qkv, lm_tensor d_out,
                                       const lm_attention_args *a) {
    lm_attention_args wide = wide_attention(*a);
    lm_tensor wide_d_qkv = wide_copy(d_qkv), wide_d_out = wide_copy(d_out);
    cpu.attention_backward(device, wide_d_qkv, wide_d_out, &wide);
    copy_back(d_qkv, wide_d_qkv);
    free(wide_d_out.data);
    free(wide.qkv.data);
    free(wide.out.data);
}

static void cross_entropy_in_fp32(lm_device *device, lm_tensor losses, lm_tensor logits, lm_tensor targets,
                                  int64_t classes, float gradient_scale, float z_loss) {
    lm_tensor wide = wide_copy(logits);
    cpu.cross_entropy(device, losses, wide, targets, classes, gradient_scale, z_loss);
    copy_back(logits, wide);
}

/* One thread, so that no product is cut into tiles before it is cut into blocks. */
static int open_devices(void **state) {
    (void)state;
    if (!lm_cpu_open(&cpu, &ALONE, 1, lm_cpu_vector_level())) return -1;
    through_fp32 = cpu;
    through_fp32.matmul = matmul_in_fp32;
    through_fp32.attention = attention_in_fp32;
    through_fp32.attention_backward = attention_backward_in_fp32;
    through_fp32.cross_entropy = cross_entropy_in_fp32;
    return 0;
}

static int close_devices(void **state) {
    (void)state;
    cpu.close(&cpu);
    return 0;
}

static void check(lm_case c, double limit) {
    for (lm_dtype dtype = LM_BF16; dtype <= LM_F16; dtype++) {
        double error = lm_case_error(&c, dtype, &cpu, &through_fp32);
        if (!(error <= limit)) fail_msg("%s in %s: %g times the tolerance", c.name, lm_float_dtype_names[dtype], error);
    }
}

/* rows, cols, depth; the four transpositions, over both types of result, overwritten and added to */
static void matmul(lm_bench *b, const int64_t *n) {
    for (int i = 0; i < 4; i++) {
        lm_product product = {.transpose_a = i / 2, .transpose_b = i % 2, .alpha = -0.5f, .beta = i < 2 ? 0 : 0.25f};
        lm_tensor left = lm_bench_input(b, b->dtype, n[product.transpose_a ? 2 : 0], n[product.transpose_a ? 0 : 2], 1);
        lm_tensor right =
            lm_bench_input(b, b->dtype, n[product.transpose_b ? 1 : 2], n[product.transpose_b ? 2 : 1], 1);
        lm_dtype type = i % 2 ? LM_F32 : b->dtype;
        lm_tensor c = product.beta == 0 ? lm_bench_output(b, type, n[0], n[1]) : lm_bench_input(b, type, n[0], n[1], 1);
        b->device->matmul(b->device, c, left, right, product);
    }
}

static void products_cross_their_panels(void **state) {
    (void)state;
    enum { SIDE = LM_PANEL_SIDE, DEPTH = LM_PANEL_DEPTH };
    check((lm_case){"full panels", matmul, {SIDE, SIDE, DEPTH}, 2e-6}, 1);
    check((lm_case){"one more each way", matmul, {SIDE + 1, SIDE + 1, DEPTH + 1}, 2e-6}, 1);
    check((lm_case){"tall", matmul, {3 * SIDE - 1, 5, 2 * DEPTH - 1}, 2e-6}, 1);
    check((lm_case){"wide", matmul, {1, 2 * SIDE + 17, 3}, 2e-6}, 1);
    check((lm_case){"deep", matmul, {19, 21, 40 * DEPTH + 3}, 1e-5}, 1);
}

/* The libraries have special cases for single rows and columns, and for every remainder of their tiles. */
static void products_of_random_shapes_agree(void **state) {
    (void)state;
    for (uint64_t draw = 0; draw < 600;) {
        lm_case c = {"random shape", matmul, {0}, 2e-6};
        for (int side = 0; side < 3; side++) {
            uint64_t bits = lm_random_bits(9, draw++);
            c.sizes[side] = 1 + (int64_t)((bits >> 8) % (2u << bits % 7));
        }
        check(c, 1);
    }
}

/* heads that share one key head, head_dim, the length of a sequence that follows a short one, dropout in percent */
static void attention(lm_bench *b, const int64_t *n) {
    int64_t rows = 3 + n[2], width = n[0] * n[1], qkv_width = width + 2 * n[1];
    lm_attention_args a = {.max_seqlen = n[2], .heads = n[0], .kv_heads = 1, .head_dim = n[1]};
    a.cu_seqlens = lm_bench_indices(b, (const int32_t[]){0, 3, (int32_t)rows}, 3, 0);
    a.qkv = lm_bench_input(b, b->dtype, rows, qkv_width, 2);
    a.out = lm_bench_output(b, b->dtype, rows, width);
    a.log_sum_exp = lm_bench_output(b, LM_F32, rows, n[0]);
    a.dropout = (lm_dropout){(float)n[3] / 100, 5, lm_bench_input(b, LM_I64, 1, rows, 0x1p50)};
    b->device->attention(b->device, &a);
    /* Both devices go backward from the same values, since theirs may differ in the last place. */
    a.out = lm_bench_input(b, b->dtype, rows, width, 1);
    a.scratch = lm_bench_scratch(b, rows, n[0]);
    lm_tensor d_out = lm_bench_input(b, b->dtype, rows, width, 1);
    b->device->attention_backward(b->device, lm_bench_output(b, b->dtype, rows, qkv_width), d_out, &a);
}

static void attention_crosses_its_windows(void **state) {
    (void)state;
    enum { WIDE_HEAD = LM_WIDEST_HEAD - 2, BEYOND_A_WINDOW = LM_SUM_FLOATS / (2 * LM_WIDEST_HEAD) + 1 };
    check((lm_case){"one window of several tiles", attention, {3, 52, 600}, 5e-6}, 1);
    check((lm_case){"two windows", attention, {2, WIDE_HEAD, BEYOND_A_WINDOW}, 1e-5}, 1);
    check((lm_case){"two windows with dropout", attention, {1, WIDE_HEAD, BEYOND_A_WINDOW, 30}, 1e-5}, 1);
    check((lm_case){"three windows of the widest head", attention, {1, LM_WIDEST_HEAD, 2L * BEYOND_A_WINDOW}, 1e-5}, 1);
}

/* rows, classes, spread. The loss scale lifts terms into fp16's range that are below it on their own. */
static void cross_entropy(lm_bench *b, const int64_t *n) {
    lm_tensor logits = lm_bench_input(b, b->dtype, n[0], lm_aligned(n[1]), (double)n[2]);
    lm_tensor targets = lm_bench_indices(b, NULL, n[0], n[1]);
    b->device->cross_entropy(b->device, lm_bench_output(b, LM_F32, 1, n[0]), logits, targets, n[1], 30000, 0.01f);
}

static void the_gradient_of_the_loss_is_rounded_once(void **state) {
    (void)state;
    check((lm_case){"cross_entropy", cross_entropy, {9, 1003, 12}, 1e-6}, 0);
}

/* Loss scaling finds an overflow by the infinity that it leaves. */
static void only_the_stored_product_overflows(void **state) {
    (void)state;
    enum { DEPTH = 2 * LM_PANEL_DEPTH };
    _Alignas(16) uint16_t a[DEPTH], b[2 * DEPTH], c[8];
    for (int i = 0; i < DEPTH; i++) {
        a[i] = b[i] = lm_f32_to_f16(256);
        b[DEPTH + i] = lm_f32_to_f16(i < DEPTH / 2 ? 256 : -256);
    }
    cpu.matmul(&cpu, (lm_tensor){c, LM_F16, 1, 2, 8}, (lm_tensor){a, LM_F16, 1, DEPTH, DEPTH},
               (lm_tensor){b, LM_F16, 2, DEPTH, DEPTH}, (lm_product){.transpose_b = true, .alpha = 1});
    assert_true(lm_f16_to_f32(c[0]) == INFINITY);
    assert_true(lm_f16_to_f32(c[1]) == 0);
}

/* Each element of a product of subnormal numbers with large ones, for a result of this type. */
static void check_subnormal_product(lm_device *device, lm_dtype result, float expected) {
    enum { SIDE = 64, COUNT = SIDE * SIDE };
    _Alignas(64) static uint16_t a[COUNT], b[COUNT];
    _Alignas(64) static float c[COUNT];
    for (int i = 0; i < COUNT; i++) {
        a[i] = lm_f32_to_bf16(0x1p-130f);
        b[i] = lm_f32_to_bf16(0x1p120f);
        c[i] = NAN;
    }
    device->matmul(device, (lm_tensor){c, result, SIDE, SIDE, SIDE}, (lm_tensor){a, LM_BF16, SIDE, SIDE, SIDE},
                   (lm_tensor){b, LM_BF16, SIDE, SIDE, SIDE}, (lm_product){.alpha = 1});
    for (int i = 0; i < COUNT; i++)
        assert_true(lm_host_get(c, result, i) == expected);
}

/* They give themselves away by taking subnormal numbers for 0. */
static void bf16_products_use_the_processors_instructions(void **state) {
    (void)state;
    if (lm_cpu_vector_level() < LM_VECTORS_AVX512_BF16) skip();
    lm_device widening;
    assert_true(lm_cpu_open(&widening, &ALONE, 1, LM_VECTORS_AVX512));
    for (lm_dtype result = LM_F32; result <= LM_BF16; result++) {
        check_subnormal_product(&cpu, result, 0);
        check_subnormal_product(&widening, result, 0x1p-4f);
    }
    widening.close(&widening);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(products_cross_their_panels),
        cmocka_unit_test(products_of_random_shapes_agree),
        cmocka_unit_test(attention_crosses_its_windows),
        cmocka_unit_test(the_gradient_of_the_loss_is_rounded_once),
        cmocka_unit_test(only_the_stored_product_overflows),
        cmocka_unit_test(bf16_products_use_the_processors_instructions),
    };
    return cmocka_run_group_tests(tests, open_devices, close_devices);
}
