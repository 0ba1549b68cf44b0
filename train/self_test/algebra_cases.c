/* Cases for the operations on tensors of any shape, and for Adam. */
#include "train/self_test/cases.h"

/* rows, cols */
static void fill(lm_bench *b, const int64_t *n) {
    b->device->fill(b->device, output(b, n[0], n[1]), 1.5);
    b->device->fill(b->device, output(b, n[0], n[1]), 0);
    b->device->fill(b->device, lm_bench_total(b, 3), 0);
    b->device->fill_normal(b->device, output(b, n[0], n[1]), 77, 0.02f);
}

/* rows, cols */
static void sums(lm_bench *b, const int64_t *n) {
    lm_tensor x = input(b, n[0], n[1], 3), huge = input(b, n[0], n[1], 1e30);
    b->device->add_sum(b->device, lm_bench_total(b, 1000), x);
    b->device->add_sum_of_squares(b->device, lm_bench_total(b, 2), x);
    b->device->add_sum_of_squares(b->device, lm_bench_total(b, 0), huge); /* squares beyond fp32 */
}

/* rows, cols, depth; all four transpositions, overwriting, and adding to both types of result */
static void matmul(lm_bench *b, const int64_t *n) {
    lm_tensor left[2], right[2];
    left[0] = input(b, n[0], n[2], 1);
    left[1] = input(b, n[2], n[0], 1);
    right[0] = input(b, n[2], n[1], 1);
    right[1] = input(b, n[1], n[2], 1);
    for (int i = 0; i < 4; i++) {
        lm_product product = {.transpose_a = i / 2, .transpose_b = i % 2, .alpha = 1};
        b->device->matmul(b->device, output(b, n[0], n[1]), left[i / 2], right[i % 2], product);
        product.alpha = -0.5f;
        product.beta = i == 0 ? 0.25f : 1;
        lm_tensor sum = lm_bench_input(b, i == 1 ? b->dtype : LM_F32, n[0], n[1], 1);
        b->device->matmul(b->device, sum, left[i / 2], right[i % 2], product);
    }
}

/* rows, cols; three tensors in one call, for three steps from zero moments */
static void adam(lm_bench *b, const int64_t *n) {
    lm_adam_job jobs[3];
    for (int i = 0; i < 3; i++) {
        int64_t rows = i == 1 ? 1 : n[i / 2], cols = i == 1 ? 3 : n[1 - i / 2];
        jobs[i] = (lm_adam_job){.gradient_scale = 0.7,
                                .beta1 = 0.9,
                                .beta2 = 0.999,
                                .decay = 0.99 - 0.1 * i,
                                .step_size = 0.05,
                                .root_scale = 3,
                                .eps = 1e-3};
        jobs[i].weight = lm_bench_input(b, LM_F32, rows, cols, 1);
        jobs[i].gradient = lm_bench_input(b, LM_F32, rows, cols, 1);
        jobs[i].m = lm_bench_input(b, LM_F32, rows, cols, 0);
        jobs[i].v = lm_bench_input(b, LM_F32, rows, cols, 0);
        if (b->dtype != LM_F32 && i != 1) jobs[i].rounded = output(b, rows, cols);
    }
    for (int step = 0; step < 3; step++)
        b->device->adam(b->device, jobs, 3);
}

const lm_case lm_algebra_cases[] = {
    {"fill, one value", fill, {1, 1}, 1e-6},
    {"fill, odd", fill, {131, 173}, 1e-6},
    {"fill, one long row", fill, {1, 40001}, 1e-6},
    {"sums, small", sums, {3, 7}, 1e-12, .fp32_only = true},
    {"sums, tall", sums, {4099, 5}, 1e-12, .fp32_only = true},
    {"sums, one long row", sums, {1, 100003}, 1e-12, .fp32_only = true},
    {"sums, more than a wave of blocks", sums, {1, 1000003}, 1e-12, .fp32_only = true},
    {"matmul, one value", matmul, {1, 1, 1}, 1e-6},
    {"matmul, odd", matmul, {7, 13, 37}, 2e-6},
    {"matmul, tall tiles", matmul, {211, 45, 67}, 2e-6},
    {"matmul, wide tiles", matmul, {3, 1365, 129}, 2e-6},
    {"matmul, deep", matmul, {17, 19, 2731}, 5e-6, .fp32_only = true},
    /* Tensor cores truncate their fp32 sum after every 16 terms, so up to 171 times 2^-23 is lost here. */
    {"matmul, deep, with truncated sums", matmul, {17, 19, 2731}, 2.5e-5},
    {"matmul, aligned widths and ragged rows", matmul, {131, 128, 96}, 2e-6},
    {"matmul, many tiles", matmul, {389, 256, 128}, 2e-6},
    {"adam, odd", adam, {67, 131}, 1e-6},
    {"adam, vectors", adam, {1, 1001}, 1e-6},
    {NULL},
};
