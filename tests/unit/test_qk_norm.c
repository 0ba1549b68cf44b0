/* What the operation cases cannot show of QK-norm: that the reference loops, which they hold every device to, are
 * right, and that the tuned CPU form takes 16-bit weights and any thread count. */
#include "tests/support/testing.h"

#include <math.h>
#include <string.h>

#include "common/self_test/cases.h"
#include "kernels/cpu/cpu.h"
#include "kernels/random.h"

static const lm_comm ALONE = {.world_size = 1, .local_world_size = 1, .cores = 1};
static lm_device reference;

enum { ROWS = 5, HEADS = 4, KV_HEADS = 2, HEAD_DIM = 6 };
enum { Q_WIDTH = HEADS * HEAD_DIM, K_WIDTH = KV_HEADS * HEAD_DIM, QKV_WIDTH = Q_WIDTH + 2 * K_WIDTH };
enum { Q_WEIGHT = ROWS * QKV_WIDTH, K_WEIGHT = Q_WEIGHT + Q_WIDTH, VALUES = K_WEIGHT + K_WIDTH };

static lm_tensor doubles(double *data, int64_t rows, int64_t cols) {
    return (lm_tensor){data, LM_F64, rows, cols, cols};
}

/* The fp64 tensors of QK-norm and attention over one sequence. `values` has qkv and then the two weights. */
typedef struct {
    double values[VALUES], input[ROWS * QKV_WIDTH], inv_rms[ROWS * (HEADS + KV_HEADS)], cos_sin[ROWS * HEAD_DIM];
    double out[ROWS * Q_WIDTH], d_out[ROWS * Q_WIDTH], log_sum_exp[ROWS * HEADS];
    lm_qk_norm_args norm;
    lm_attention_args attention;
} layer;

/* A rope_scale of 0 leaves RoPE out. */
static void open_layer(layer *l, bool per_head, double rope_scale) {
    static int32_t positions[ROWS] = {0, 1, 2, 3, 4}, cu_seqlens[] = {0, ROWS};
    for (int i = 0; i < VALUES; i++)
        l->values[i] = 4 * lm_uniform(1, i) - 2;
    for (int i = 0; i < ROWS * Q_WIDTH; i++)
        l->d_out[i] = 2 * lm_uniform(2, i) - 1;
    for (int r = 0; r < ROWS; r++)
        for (int i = 0; i < HEAD_DIM / 2; i++) {
            l->cos_sin[r * HEAD_DIM + i] = rope_scale * cos(r / (i + 1.0));
            l->cos_sin[r * HEAD_DIM + HEAD_DIM / 2 + i] = rope_scale * sin(r / (i + 1.0));
        }
    l->attention = (lm_attention_args){.out = doubles(l->out, ROWS, Q_WIDTH),
                                       .log_sum_exp = doubles(l->log_sum_exp, ROWS, HEADS),
                                       .qkv = doubles(l->values, ROWS, QKV_WIDTH),
                                       .cu_seqlens = {cu_seqlens, LM_I32, 1, 2, 2},
                                       .max_seqlen = ROWS,
                                       .heads = HEADS,
                                       .kv_heads = KV_HEADS,
                                       .head_dim = HEAD_DIM,
                                       .cos_sin = doubles(rope_scale == 0 ? NULL : l->cos_sin, ROWS, HEAD_DIM),
                                       .positions = {positions, LM_I32, 1, ROWS, ROWS}};
    l->norm = (lm_qk_norm_args){.qk = lm_queries_and_keys(l->attention.qkv, &l->attention),
                                .input = doubles(l->input, ROWS, Q_WIDTH + K_WIDTH),
                                .inv_rms = doubles(l->inv_rms, ROWS, per_head ? HEADS + KV_HEADS : 2),
                                .q_weight = doubles(l->values + Q_WEIGHT, 1, per_head ? HEAD_DIM : Q_WIDTH),
                                .k_weight = doubles(l->values + K_WEIGHT, 1, per_head ? HEAD_DIM : K_WIDTH),
                                .heads = HEADS,
                                .kv_heads = KV_HEADS,
                                .head_dim = HEAD_DIM,
                                .per_head = per_head,
                                .eps = 0.01f,
                                .cos_sin = l->attention.cos_sin,
                                .positions = l->attention.positions};
}

static void qk_norm_equals_rmsnorm_and_then_rope(void **state) {
    (void)state;
    for (int per_head = 0; per_head < 2; per_head++) {
        layer fused, apart;
        open_layer(&fused, per_head, 1.14);
        open_layer(&apart, per_head, 1.14);
        reference.qk_norm(&reference, &fused.norm);
        for (int64_t col = 0; col < Q_WIDTH + K_WIDTH;) {
            lm_tensor weight = col < Q_WIDTH ? apart.norm.q_weight : apart.norm.k_weight;
            lm_tensor x = lm_cols(apart.norm.qk, col, weight.cols);
            lm_rmsnorm_args norm = {
                .y = x, .inv_rms = doubles(apart.inv_rms, 1, ROWS), .x = x, .weight = weight, .eps = apart.norm.eps};
            reference.rmsnorm(&reference, &norm);
            col += weight.cols;
        }
        reference.rope(&reference, apart.norm.qk, apart.norm.cos_sin, apart.norm.positions, false);
        for (int i = 0; i < VALUES; i++)
            expect_near(fused.values[i], apart.values[i], 1e-12);
    }
}

/* The loss is sum(d_out * out), after one value has been moved by `step`. */
static double loss_of(layer *l, bool per_head, double rope_scale, int value, double step) {
    open_layer(l, per_head, rope_scale);
    l->values[value] += step;
    reference.qk_norm(&reference, &l->norm);
    reference.attention(&reference, &l->attention);
    double loss = 0;
    for (int i = 0; i < ROWS * Q_WIDTH; i++)
        loss += l->d_out[i] * l->out[i];
    return loss;
}

static void expect_finite_differences(bool per_head, double rope_scale) {
    const double step = 1e-5;
    double gradients[VALUES] = {0};
    layer l;
    loss_of(&l, per_head, rope_scale, 0, 0);
    lm_tensor d_qkv = doubles(gradients, ROWS, QKV_WIDTH);
    reference.attention_backward(&reference, d_qkv, doubles(l.d_out, ROWS, Q_WIDTH), &l.attention);
    reference.qk_norm_backward(&reference, lm_queries_and_keys(d_qkv, &l.attention),
                               doubles(gradients + Q_WEIGHT, 1, l.norm.q_weight.cols),
                               doubles(gradients + K_WEIGHT, 1, l.norm.k_weight.cols), false, &l.norm);
    for (int i = 0; i < VALUES; i++) {
        double above = loss_of(&l, per_head, rope_scale, i, step), below = loss_of(&l, per_head, rope_scale, i, -step);
        expect_near(gradients[i], (above - below) / (2 * step), 1e-8);
    }
}

/* SmolLM3 has layers without RoPE, and YaRN scales the table. */
static void gradients_through_attention_equal_finite_differences(void **state) {
    (void)state;
    static const double rope_scales[] = {0, 1, 1.14};
    for (int per_head = 0; per_head < 2; per_head++)
        for (size_t i = 0; i < sizeof rope_scales / sizeof *rope_scales; i++)
            expect_finite_differences(per_head, rope_scales[i]);
}

static const lm_case *next_qk_norm_case(int *index) {
    const lm_case *c = lm_case_at((*index)++);
    while (c && strncmp(c->name, "qk_norm", strlen("qk_norm")) != 0)
        c = lm_case_at((*index)++);
    return c;
}

static void the_thread_count_changes_no_bit(void **state) {
    (void)state;
    lm_device one, five;
    assert_true(lm_cpu_open(&one, &ALONE, 1, lm_cpu_vector_level()));
    assert_true(lm_cpu_open(&five, &ALONE, 5, lm_cpu_vector_level()));
    int index = 0, cases = 0;
    for (const lm_case *c; (c = next_qk_norm_case(&index)); cases++)
        assert_true(lm_case_error(c, LM_F32, &five, &one) == 0);
    assert_true(cases > 0);
    one.close(&one);
    five.close(&five);
}

static void fp32_activations_take_16_bit_weights(void **state) {
    (void)state;
    lm_device cpu;
    assert_true(lm_cpu_open(&cpu, &ALONE, 2, lm_cpu_vector_level()));
    int index = 0, cases = 0;
    for (const lm_case *listed; (listed = next_qk_norm_case(&index)); cases++) {
        lm_case c = *listed;
        c.variant.forward_only = true;
        for (c.variant.weight_dtype = LM_BF16; c.variant.weight_dtype <= LM_F16; c.variant.weight_dtype++)
            assert_true(lm_case_error(&c, LM_F32, &cpu, &reference) <= 1);
    }
    assert_true(cases > 0);
    cpu.close(&cpu);
}

/* These weights are wider than the scratch that holds their gradients' partial sums. */
static void the_widest_weights_agree_with_the_reference(void **state) {
    (void)state;
    lm_device cpu;
    assert_true(lm_cpu_open(&cpu, &ALONE, 2, lm_cpu_vector_level()));
    lm_case c = *lm_case_named("qk_norm, full width, head of 128");
    c.sizes[0] = 8, c.sizes[1] = 1024, c.sizes[2] = 32, c.sizes[3] = LM_WIDEST_HEAD;
    assert_true(lm_case_error(&c, LM_F32, &cpu, &reference) <= 1);
    cpu.close(&cpu);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(qk_norm_equals_rmsnorm_and_then_rope),
        cmocka_unit_test(gradients_through_attention_equal_finite_differences),
        cmocka_unit_test(the_thread_count_changes_no_bit),
        cmocka_unit_test(fp32_activations_take_16_bit_weights),
        cmocka_unit_test(the_widest_weights_agree_with_the_reference),
    };
    lm_reference_open(&reference, &ALONE);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
