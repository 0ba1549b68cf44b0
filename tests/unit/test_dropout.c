/* The reference device's dropout, which the operation cases hold every other device to. */
#include "tests/support/testing.h"

#include <math.h>

#include "kernels/cpu/cpu.h"
#include "kernels/random.h"

static const lm_comm ALONE = {.world_size = 1, .local_world_size = 1, .cores = 1};
static lm_device device;

enum { SIDE = 384, DRAWS = SIDE * SIDE };
static const double DEVIATIONS = 4.5; /* of a mean: an independent draw is beyond them once in 150,000 */

typedef struct {
    float values[SIDE][SIDE];
} mask;

static lm_tensor dense(void *data, lm_dtype dtype, int64_t rows, int64_t cols) {
    return (lm_tensor){data, dtype, rows, cols, cols};
}

/* The dropout of ones, in rows at consecutive places. */
static void draw_mask(mask *m, float rate, uint64_t key, int64_t first_place) {
    int64_t places[SIDE];
    for (int r = 0; r < SIDE; r++) {
        places[r] = first_place + r;
        for (int c = 0; c < SIDE; c++)
            m->values[r][c] = 1;
    }
    lm_tensor x = dense(m->values, LM_F32, SIDE, SIDE);
    device.dropout(&device, x, x, &(lm_dropout){rate, key, dense(places, LM_I64, 1, SIDE)}, false);
}

/* A query to each row, and a key to each column. */
static void draw_attention_mask(mask *m, float rate, uint32_t head) {
    for (uint32_t r = 0; r < SIDE; r++)
        for (uint32_t c = 0; c < SIDE; c++)
            m->values[r][c] =
                lm_dropout_keeps(lm_random_bits(1, r), lm_attention_draw(head, c), lm_dropout_threshold(rate));
}

/* Between a, and b moved by some rows and columns. */
static void expect_no_correlation(const mask *a, const mask *b, double rate, int down, int across) {
    double sum = 0, pairs = (SIDE - down) * (SIDE - across);
    for (int r = 0; r + down < SIDE; r++)
        for (int c = 0; c + across < SIDE; c++)
            sum += ((a->values[r][c] == 0) - rate) * ((b->values[r + down][c + across] == 0) - rate);
    expect_near(sum / pairs / (rate * (1 - rate)), 0, DEVIATIONS / sqrt(pairs));
}

static void the_right_share_is_kept_and_scaled_up(void **state) {
    (void)state;
    static mask m;
    const float rates[] = {0, 0.05f, 0.1f, 0.5f, 0.99f};
    for (int i = 0; i < 5; i++) {
        double rate = rates[i], kept = 0;
        draw_mask(&m, rates[i], 7, 0);
        for (int r = 0; r < SIDE; r++)
            for (int c = 0; c < SIDE; c++) {
                if (m.values[r][c] == 0) continue;
                expect_near(m.values[r][c] * (1 - rate), 1, 1e-7);
                kept++;
            }
        expect_near(kept / DRAWS, 1 - rate, DEVIATIONS * sqrt(rate * (1 - rate) / DRAWS));
    }
}

static void neighbours_are_independent(void **state) {
    (void)state;
    static mask m, other;
    const float rates[] = {0.1f, 0.5f};
    for (int i = 0; i < 2; i++) {
        float rate = rates[i];
        draw_mask(&m, rate, 7, 0);
        for (int distance = 1; distance <= 64; distance *= 2) {
            expect_no_correlation(&m, &m, rate, 0, distance);
            expect_no_correlation(&m, &m, rate, distance, 0);
            expect_no_correlation(&m, &m, rate, distance, distance);
        }
        draw_mask(&other, rate, 8, 0);
        expect_no_correlation(&m, &other, rate, 0, 0);
        draw_mask(&other, rate, 7, (int64_t)1 << 32);
        expect_no_correlation(&m, &other, rate, 0, 0);

        draw_attention_mask(&m, rate, 0);
        for (uint32_t head = 1; head <= 32; head *= 2) {
            draw_attention_mask(&other, rate, head);
            expect_no_correlation(&m, &other, rate, 0, 0);
            expect_no_correlation(&other, &m, rate, 0, 1);
            expect_no_correlation(&other, &other, rate, 0, 1);
        }
    }
}

static void the_mask_of_a_row_follows_its_place(void **state) {
    (void)state;
    static mask m, later;
    draw_mask(&m, 0.5f, 7, 1000);
    draw_mask(&later, 0.5f, 7, 1001);
    assert_memory_equal(m.values[1], later.values[0], (SIDE - 1) * sizeof m.values[0]);
}

enum { ROWS = 9, HEADS = 4, KV_HEADS = 2, HEAD_DIM = 4 };
enum { WIDTH = HEADS * HEAD_DIM, QKV_WIDTH = (HEADS + 2 * KV_HEADS) * HEAD_DIM };

/* sum(d_out * out) */
static double attention_loss(const lm_attention_args *a, const double *d_out) {
    device.attention(&device, a);
    double loss = 0;
    for (int i = 0; i < ROWS * WIDTH; i++)
        loss += d_out[i] * ((const double *)a->out.data)[i];
    return loss;
}

/* In fp64 tensors, which only the reference takes. */
static void attention_backward_matches_finite_differences(void **state) {
    (void)state;
    double qkv[ROWS * QKV_WIDTH], d_qkv[ROWS * QKV_WIDTH], out[ROWS * WIDTH], d_out[ROWS * WIDTH], totals[ROWS * HEADS];
    int32_t starts[] = {0, 3, ROWS};
    int64_t places[ROWS] = {40, 41, 42, 7, 8, 9, 10, 11, 12};
    for (int i = 0; i < ROWS * QKV_WIDTH; i++)
        qkv[i] = 4 * lm_uniform(1, i) - 2;
    for (int i = 0; i < ROWS * WIDTH; i++)
        d_out[i] = 2 * lm_uniform(2, i) - 1;
    lm_attention_args a = {.out = dense(out, LM_F64, ROWS, WIDTH),
                           .log_sum_exp = dense(totals, LM_F64, ROWS, HEADS),
                           .qkv = dense(qkv, LM_F64, ROWS, QKV_WIDTH),
                           .cu_seqlens = dense(starts, LM_I32, 1, 3),
                           .max_seqlen = ROWS - 3,
                           .heads = HEADS,
                           .kv_heads = KV_HEADS,
                           .head_dim = HEAD_DIM};
    double undropped = attention_loss(&a, d_out);
    a.dropout = (lm_dropout){0.4f, 3, dense(places, LM_I64, 1, ROWS)};
    assert_true(fabs(attention_loss(&a, d_out) - undropped) > 0.1);
    device.attention_backward(&device, dense(d_qkv, LM_F64, ROWS, QKV_WIDTH), dense(d_out, LM_F64, ROWS, WIDTH), &a);

    const double step = 1e-5;
    for (int i = 0; i < ROWS * QKV_WIDTH; i++) {
        double value = qkv[i];
        qkv[i] = value + step;
        double above = attention_loss(&a, d_out);
        qkv[i] = value - step;
        double below = attention_loss(&a, d_out);
        qkv[i] = value;
        expect_near(d_qkv[i], (above - below) / (2 * step), 1e-8);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_right_share_is_kept_and_scaled_up),
        cmocka_unit_test(neighbours_are_independent),
        cmocka_unit_test(the_mask_of_a_row_follows_its_place),
        cmocka_unit_test(attention_backward_matches_finite_differences),
    };
    lm_reference_open(&device, &ALONE);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
