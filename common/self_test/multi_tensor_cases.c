/* These cases cover lists of jobs, which a GPU runs in one launch. A long list is uploaded, and a short one is not. */
#include "common/self_test/cases.h"

#include <math.h>
#include <stdlib.h>

#include "common/base/memory.h"

/* Job i has up to `rows` rows of its own in a tall tensor. Neighbouring jobs differ in height and in width. */
static lm_tensor slice_of(lm_tensor tall, int64_t i, int64_t rows) {
    return lm_cols(lm_rows(tall, i * rows, rows - i % rows), 0, tall.cols - i % 3);
}

/* The sizes are jobs, rows and cols. */
static void fills(lm_bench *b, const int64_t *n) {
    lm_tensor x = input(b, n[0] * n[1], n[2], 1), codes = lm_bench_indices(b, NULL, n[2], 100);
    lm_fill_job *jobs = lm_alloc(n[0] + 1, sizeof *jobs);
    for (int64_t i = 0; i < n[0]; i++)
        jobs[i] = (lm_fill_job){slice_of(x, i, n[1]), (lm_fill_kind)(i % 3), (double)(i % 2), 0.5, (uint64_t)i};
    jobs[n[0]] = (lm_fill_job){lm_cols(codes, 1, n[2] - 2), LM_FILL_CONSTANT};
    b->device->multi_fill(b->device, jobs, n[0] + 1);
    free(jobs);
}

static lm_formula formula_of(const char *text, lm_tensor w, lm_tensor m, lm_tensor g, double lr) {
    static const lm_operand_name names[] = {{"w", true}, {"m", true}, {"g", true}, {"lr", false}, {NULL}};
    const lm_operand operands[] = {{.tensor = w}, {.tensor = m}, {.tensor = g}, {.number = lr}};
    lm_formula_tree tree;
    lm_formula formula;
    if (lm_formula_parse(&tree, text, names) || lm_formula_bind(&formula, &tree, names, operands)) abort();
    return formula;
}

/* The sizes are jobs, rows and cols. There are three different formulas, of which one rounds its bf16 weight
 * stochastically. */
static void formulas(lm_bench *b, const int64_t *n) {
    static const char *const texts[] = {"m = m + lr * (g - m); w = w - lr * m", "w = g",
                                        "m = abs(m) * lr; w = g > 0 ? w / (m + 1) : sqrt(m)"};
    lm_tensor w = lm_bench_input(b, LM_BF16, n[0] * n[1], n[2], 1), m = input(b, w.rows, w.cols, 1);
    lm_tensor g = lm_bench_input(b, LM_F32, w.rows, w.cols, 1), exact = lm_bench_output(b, LM_F32, w.rows, w.cols);
    lm_formula *jobs = lm_alloc(n[0], sizeof *jobs);
    for (int64_t i = 0; i < n[0]; i++) {
        jobs[i] = formula_of(texts[i % 3], slice_of(w, i, n[1]), slice_of(m, i, n[1]), slice_of(g, i, n[1]),
                             1 / (double)(i + 2));
        jobs[i].roundings[0] = (lm_rounding){i % 3 == 0, (uint64_t)i, 7 * i};
    }
    b->device->compute(b->device, jobs, n[0]);
    LM_COMPUTE(b->device, "exact = w", exact, w);
    free(jobs);
}

/* The sizes are jobs, rows and cols. Every kind of reduction runs along every axis, over two types. */
static void summaries(lm_bench *b, const int64_t *n) {
    lm_tensor x[2] = {input(b, n[1], n[2], 1)}, out = lm_bench_input(b, LM_F32, n[0], lm_max(n[1], n[2]), 1);
    x[1] = lm_bench_input(b, LM_F32, n[1], n[2], 1);
    lm_summary_job *jobs = lm_alloc(n[0], sizeof *jobs);
    for (int64_t i = 0; i < n[0]; i++) {
        lm_tensor part = lm_rows(x[i % 2], 0, n[1] - i % 4), row = lm_rows(out, i, 1);
        const lm_tensor outs[] = {lm_cols(row, 0, 1), lm_cols(row, 0, part.cols),
                                  lm_column(lm_cols(row, 0, part.rows))};
        jobs[i] = (lm_summary_job){outs[i % 3], part, (lm_summary)(i / 3 % 3)};
    }
    b->device->multi_summarize(b->device, jobs, n[0]);
    free(jobs);
}

/* Job i takes a square of its own: mostly of two sizes, and now and then one that is not aligned. */
static lm_tensor square_of(lm_tensor tall, int64_t i, int64_t rows, int64_t cols, bool transposed) {
    lm_tensor own = lm_rows(tall, i * tall.cols, transposed ? cols : rows);
    return lm_cols(own, i % 7 == 6, transposed ? rows : cols);
}

/* The sizes are jobs, rows, cols and depth. The four transpositions run one after another, and add to the results of
 * the first. */
static void matmuls(lm_bench *b, const int64_t *n) {
    int64_t side = lm_max(n[1], lm_max(n[2], n[3])) + 1;
    lm_tensor left = input(b, n[0] * side, side, 1), right = input(b, left.rows, side, 1);
    lm_tensor wide = lm_bench_input(b, LM_F32, left.rows, side, 1), narrow = input(b, left.rows, side, 1);
    lm_matmul_job *jobs = lm_alloc(n[0], sizeof *jobs);
    for (int call = 0; call < 5; call++) {
        lm_product product = {call / 2 % 2, call % 2, .alpha = 0.5f, .beta = call == 0 ? 0 : 1};
        for (int64_t i = 0; i < n[0]; i++) {
            int64_t rows = n[1] - (i % 3 == 2);
            jobs[i] = (lm_matmul_job){square_of(call < 4 ? wide : narrow, i, rows, n[2], false),
                                      square_of(left, i, rows, n[3], product.transpose_a),
                                      square_of(right, i, n[3], n[2], product.transpose_b), product};
            if (i == 3) jobs[i].product.alpha = -1;
        }
        b->device->batched_matmul(b->device, jobs, n[0]);
    }
    free(jobs);
}

/* The sizes are jobs and depth. The results are small and their sums long, as in a LoRA factor's gradient. */
static void long_matmuls(lm_bench *b, const int64_t *n) {
    enum { SIDE = 8 };
    lm_tensor left = input(b, n[1], n[0] * SIDE, 1), right = input(b, n[1], SIDE, 1);
    lm_matmul_job *jobs = lm_alloc(n[0], sizeof *jobs);
    for (int64_t i = 0; i < n[0]; i++)
        jobs[i] = (lm_matmul_job){lm_bench_output(b, LM_F32, SIDE, SIDE),
                                  lm_cols(left, i * SIDE, SIDE),
                                  right,
                                  {.transpose_a = true, .alpha = 1}};
    b->device->batched_matmul(b->device, jobs, n[0]);
    free(jobs);
}

/* The sizes are jobs, rows and cols. Every other job keeps its weight in bf16, two in four their moments, and one in
 * three its gradient. The last has no decay, and so does not read its weight. */
static void adam_in_bf16(lm_bench *b, const int64_t *n) {
    lm_tensor weight[2], m[2], v[2], gradient[2];
    int64_t rows = n[0] * n[1];
    for (int narrow = 0; narrow < 2; narrow++) {
        gradient[narrow] = lm_bench_input(b, narrow ? LM_BF16 : LM_F32, rows, n[2], 1);
        weight[narrow] = lm_bench_input(b, narrow ? LM_BF16 : LM_F32, rows, n[2], 1);
        m[narrow] = lm_bench_input(b, narrow ? LM_BF16 : LM_F32, rows, n[2], 1);
        v[narrow] = lm_bench_input(b, narrow ? LM_BF16 : LM_F32, rows, n[2], 0);
    }
    lm_adam_job *jobs = lm_alloc(n[0], sizeof *jobs);
    for (int64_t i = 0; i < n[0]; i++) {
        bool narrow_weight = i % 2, narrow_state = i / 2 % 2;
        jobs[i] = (lm_adam_job){.weight = slice_of(weight[narrow_weight], i, n[1]),
                                .m = slice_of(m[narrow_state], i, n[1]),
                                .v = slice_of(v[narrow_state], i, n[1]),
                                .gradient = slice_of(gradient[i % 3 == 0], i, n[1]),
                                .gradient_scale = 0.7,
                                .beta1 = 0.9,
                                .beta2 = 0.9,
                                .decay = 0.99,
                                .step_size = 0.05,
                                .root_scale = 3,
                                .eps = 0.1,
                                .weight_rounding = {narrow_weight, 3 * (uint64_t)i, i},
                                .m_rounding = {narrow_state, 3 * (uint64_t)i + 1, i},
                                .v_rounding = {narrow_state, 3 * (uint64_t)i + 2, i}};
    }
    jobs[n[0] - 1].decay = 0;
    b->device->fill(b->device, jobs[n[0] - 1].weight, NAN);
    b->device->adam(b->device, jobs, n[0]);
    free(jobs);
}

static const lm_adam_job ADAM_SETTINGS = {
    .gradient_scale = 1, .beta1 = 0.8, .beta2 = 0.6, .decay = 0.99, .step_size = 0.05, .root_scale = 3, .eps = 0.03};

/* The sizes are jobs, rows, cols and block. One step starts from zero moments, with gradients of 1 and -1 so that no
 * code is near a tie. Every other weight and every third gradient is bf16, and the last weight is not read. */
static void adam_8bit_in_bf16(lm_bench *b, const int64_t *n) {
    int64_t rows = n[0] * n[1];
    lm_tensor weight[2] = {lm_bench_input(b, LM_F32, rows, n[2], 1)}, gradient = input(b, rows, n[2], 1);
    weight[1] = lm_bench_input(b, LM_BF16, rows, n[2], 1);
    lm_tensor m = lm_bench_input(b, LM_U8, rows, n[2], 0), v = lm_bench_input(b, LM_U8, rows, n[2], 0);
    lm_tensor scales = input(b, 2 * n[0], lm_ceil_div(n[1] * n[2], n[3]), 0);
    lm_tensor narrow = lm_bench_input(b, LM_BF16, rows, n[2], 1);
    LM_COMPUTE(b->device, "gradient = gradient > 0 ? 1 : -1;  narrow = narrow > 0 ? 1 : -1", gradient, narrow);
    lm_adam_8bit_job *jobs = lm_alloc(n[0], sizeof *jobs);
    for (int64_t i = 0; i < n[0]; i++) {
        lm_adam_job adam = ADAM_SETTINGS;
        adam.weight = slice_of(weight[i % 2], i, n[1]);
        adam.m = slice_of(m, i, n[1]);
        adam.v = slice_of(v, i, n[1]);
        adam.gradient = slice_of(i % 3 ? gradient : narrow, i, n[1]);
        adam.weight_rounding = (lm_rounding){i % 2, (uint64_t)i, i};
        jobs[i] = (lm_adam_8bit_job){adam, lm_rows(scales, 2 * i, 1), lm_rows(scales, 2 * i + 1, 1), n[3]};
    }
    jobs[n[0] - 1].adam.decay = 0;
    b->device->fill(b->device, jobs[n[0] - 1].adam.weight, NAN);
    b->device->adam_8bit(b->device, jobs, n[0]);
    free(jobs);
}

/* The sizes are rows and cols. One input goes through three masks, and the results through them again into one sum. */
static void dropouts(lm_bench *b, const int64_t *n) {
    lm_tensor x = input(b, n[0], n[1], 1), token_index = lm_bench_input(b, LM_I64, 1, n[0], 0x1p50);
    lm_tensor sum = output(b, n[0], n[1]);
    lm_dropout_job spread[LM_MOST_DROPOUT_JOBS], summed[LM_MOST_DROPOUT_JOBS];
    for (int i = 0; i < LM_MOST_DROPOUT_JOBS; i++) {
        lm_dropout mask = {0.5f, (uint64_t)i, token_index};
        spread[i] = (lm_dropout_job){output(b, n[0], n[1]), x, mask};
        summed[i] = (lm_dropout_job){sum, spread[i].y, mask, i > 0};
    }
    b->device->multi_dropout(b->device, spread, LM_MOST_DROPOUT_JOBS);
    b->device->multi_dropout(b->device, summed, LM_MOST_DROPOUT_JOBS);
}

/* A wrong stochastic rounding moves a quarter of the elements or more by one unit, and a
 * comparison allows that of one in eight, so each case rounds every element of its tensors. */
static lm_adam_job job_with_bf16_weight(lm_bench *b, int64_t rows, int64_t cols) {
    lm_adam_job job = ADAM_SETTINGS;
    job.weight_rounding = (lm_rounding){true, 1, 7};
    job.weight = lm_bench_input(b, LM_BF16, rows, cols, 1);
    job.gradient = input(b, rows, cols, 1);
    return job;
}

/* The sizes are the rows and the columns. */
static void adam_rounding(lm_bench *b, const int64_t *n) {
    lm_adam_job job = job_with_bf16_weight(b, n[0], n[1]);
    job.m = lm_bench_input(b, LM_BF16, n[0], n[1], 1);
    job.v = lm_bench_input(b, LM_BF16, n[0], n[1], 0);
    job.m_rounding = (lm_rounding){true, 2, 7};
    job.v_rounding = (lm_rounding){true, 3, 7};
    b->device->adam(b->device, &job, 1);
}

/* The sizes are the rows, the columns and the block. The moments start at zero and each gradient is 1 or -1, so that no
 * code is near a tie. */
static void adam_8bit_rounding(lm_bench *b, const int64_t *n) {
    lm_adam_8bit_job job = {job_with_bf16_weight(b, n[0], n[1]), .block = n[2]};
    lm_tensor gradient = job.adam.gradient;
    LM_COMPUTE(b->device, "gradient = gradient > 0 ? 1 : -1", gradient);
    job.adam.m = lm_bench_input(b, LM_U8, n[0], n[1], 0);
    job.adam.v = lm_bench_input(b, LM_U8, n[0], n[1], 0);
    job.m_scales = input(b, 1, lm_ceil_div(n[0] * n[1], n[2]), 0);
    job.v_scales = input(b, 1, job.m_scales.cols, 0);
    b->device->adam_8bit(b->device, &job, 1);
}

const lm_case lm_multi_tensor_cases[] = {
    {"multi-tensor fill, few", fills, {5, 3, 37}, 1e-6},
    {"multi-tensor fill, many", fills, {41, 3, 701}, 1e-6},
    {"multi-tensor compute, few", formulas, {3, 3, 37}, 1e-30},
    {"multi-tensor compute, uploaded", formulas, {15, 3, 401}, 1e-30},
    {"multi-tensor compute, several tiles a block", formulas, {4, 37, 1501}, 1e-30, .fp32_only = true},
    {"multi-tensor compute, more than a table", formulas, {1001, 1, 5}, 1e-30, .fp32_only = true},
    {"multi-tensor summarize, few", summaries, {9, 37, 61}, 2e-7},
    {"multi-tensor summarize, many", summaries, {29, 67, 131}, 2e-7},
    {"multi-tensor dropout, odd", dropouts, {37, 53}, 1e-6},
    {"multi-tensor dropout, aligned", dropouts, {11, 256}, 1e-6},
    {"batched matmul, small", matmuls, {7, 9, 13, 15}, 2e-6},
    {"batched matmul, aligned", matmuls, {8, 64, 48, 32}, 2e-6},
    {"batched matmul, rank of 1", matmuls, {5, 21, 1, 33}, 2e-6},
    {"batched matmul, depth of 1", matmuls, {5, 2, 37, 1}, 2e-6},
    {"batched matmul, long sums", long_matmuls, {3, 8200}, 2e-5},
    {"batched matmul, more than a call takes", matmuls, {531, 3, 2, 3}, 2e-6, .fp32_only = true},
    {"adam, bf16 weights and moments, few", adam_in_bf16, {4, 3, 131}, 1e-6, .fp32_only = true},
    {"adam, bf16 weights and moments, many", adam_in_bf16, {19, 2, 1101}, 1e-6, .fp32_only = true},
    {"adam_8bit, bf16 weights, few", adam_8bit_in_bf16, {4, 3, 132, 256}, 1e-6, .fp32_only = true},
    {"adam_8bit, bf16 weights, many", adam_8bit_in_bf16, {67, 2, 301, 256}, 1e-6, .fp32_only = true},
    {"adam, stochastic rounding", adam_rounding, {5, 131}, 1e-6, .fp32_only = true},
    {"adam_8bit, stochastic rounding", adam_8bit_rounding, {5, 131, 256}, 1e-6, .fp32_only = true},
    {NULL},
};
