/* These cases cover the operations on tensors of any shape, and Adam. */
#include "common/self_test/cases.h"

#include <stdlib.h>

#include "common/base/memory.h"
#include "kernels/codebook.h"

/* This returns seeded values in a view that starts `offset` elements into its rows. */
static lm_tensor shifted(lm_bench *b, lm_dtype dtype, int64_t rows, int64_t cols, int64_t offset) {
    return lm_cols(lm_bench_input(b, dtype, rows, offset + cols, 1), offset, cols);
}

/* This returns seeded values that start `offset` elements into their buffer, with no gap between the rows. */
static lm_tensor dense(lm_bench *b, lm_dtype dtype, int64_t rows, int64_t cols, int64_t offset) {
    return lm_view(shifted(b, dtype, 1, rows * cols, offset), (lm_region){0, rows, cols, cols});
}

/* The sizes are rows and cols. */
static void fill(lm_bench *b, const int64_t *n) {
    b->device->fill(b->device, output(b, n[0], n[1]), 1.5);
    b->device->fill(b->device, output(b, n[0], n[1]), 0);
    b->device->fill(b->device, lm_bench_total(b, 3), 0);
    b->device->fill_normal(b->device, output(b, n[0], n[1]), 77, 0.02f);
    b->device->fill_uniform(b->device, output(b, n[0], n[1]), 78, -0.25f, 3);
    b->device->fill_uniform(b->device, shifted(b, b->dtype, n[0], n[1], 1), 79, 1, 2);
}

/* The sizes are rows, cols and offset. The draws pass a multiple of 2^32. The copy in fp32 is there to be compared
 * exactly. */
static void stochastic_rounding(lm_bench *b, const int64_t *n) {
    lm_tensor x = shifted(b, LM_F32, n[0], n[1], n[2]), y = shifted(b, LM_BF16, n[0], n[1], n[2]);
    lm_tensor wide = lm_bench_output(b, LM_F32, n[0], n[1]);
    lm_formula copy =
        lm_copy_formula(y, x, (lm_rounding){true, 0xfedcba9876543210u, ((int64_t)3 << 32) - n[0] * n[1] / 3});
    b->device->compute(b->device, &copy, 1);
    LM_COMPUTE(b->device, "wide = y", wide, y);
}

/* The size is the count. The values are the largest finite ones, infinities, and NaNs, one with its payload in the bits
 * that are dropped. They are compared as small finite numbers. */
static void round_extremes(lm_bench *b, const int64_t *n) {
    static const uint32_t bits[] = {0x7f7fffff, 0xff7fffff, 0x7f7f0001, 0x7f7effff, 0x7f800000, 0xff800000,
                                    0x7f800001, 0xffffffff, 0x00000000, 0x80000000, 0x3f800000};
    uint32_t *values = lm_alloc(n[0], sizeof *values);
    for (int64_t i = 0; i < n[0]; i++)
        values[i] = bits[i % LM_COUNT_OF(bits)];
    lm_tensor x = lm_bench_scratch(b, 1, n[0]), storage = lm_bench_scratch(b, 1, n[0]), kind = output(b, 1, n[0]);
    lm_tensor y = {storage.data, LM_BF16, 1, n[0], n[0]};
    b->device->upload(b->device, x, values);
    free(values);
    lm_formula copy = lm_copy_formula(y, x, (lm_rounding){true, 5, 0});
    b->device->compute(b->device, &copy, 1);
    LM_COMPUTE(b->device, "kind = y == y ? (y - y == 0 ? y / 1e38 : 4 * sign(y)) : 5", kind, y);
}

/* The sizes are rows and cols. */
static void sums(lm_bench *b, const int64_t *n) {
    lm_tensor x = input(b, n[0], n[1], 3), huge = input(b, n[0], n[1], 1e30);
    const lm_sum_job jobs[] = {{lm_bench_total(b, 1000), x, false},
                               {lm_bench_total(b, 2), x, true},
                               {lm_bench_total(b, 5), lm_bench_input(b, LM_BF16, n[0], n[1], 3), true},
                               {lm_bench_total(b, 0), huge, true}}; /* Its squares overflow fp32. */
    b->device->add_sums(b->device, jobs, LM_COUNT_OF(jobs));
}

/* The sizes are jobs and cols. Job i takes i rows, so the first is empty. */
static void many_sums(lm_bench *b, const int64_t *n) {
    lm_tensor x = input(b, n[0], n[1], 3), totals = lm_bench_input(b, LM_F64, 1, n[0], 5);
    lm_sum_job *jobs = lm_alloc(n[0], sizeof *jobs);
    for (int64_t i = 0; i < n[0]; i++)
        jobs[i] = (lm_sum_job){lm_cols(totals, i, 1), lm_rows(x, 0, i), .squares = i % 2};
    b->device->add_sums(b->device, jobs, n[0]);
    free(jobs);
}

/* The sizes are rows, cols and offset. The formula is an optimizer's step in mixed types, in place. */
static void formula_step(lm_bench *b, const int64_t *n) {
    lm_tensor w = shifted(b, LM_F32, n[0], n[1], n[2]), m = shifted(b, b->dtype, n[0], n[1], 0);
    lm_tensor g = shifted(b, b->dtype == LM_F16 ? LM_BF16 : LM_F16, n[0], n[1], n[2]);
    lm_tensor rounded = shifted(b, b->dtype, n[0], n[1], n[2]), absent = {0};
    double beta = 0.9;
    LM_COMPUTE(b->device,
               "m = beta * m + (1 - beta) * g; w = w - 0.3 * m / (sqrt(g * g) + 0.5); rounded = w; absent = m", w, m, g,
               rounded, absent, beta);
}

/* The sizes are rows, cols and offset. The formulas have every kind of broadcast operand, and contiguous tensors. */
static void formula_repeats(lm_bench *b, const int64_t *n) {
    lm_tensor row = shifted(b, b->dtype, 1, n[1], n[2]), column = shifted(b, b->dtype, n[0], 1, n[2]);
    lm_tensor upright = lm_column(shifted(b, LM_F32, 1, n[0], n[2])), one = shifted(b, b->dtype, 1, 1, n[2]);
    lm_tensor wide_row = shifted(b, LM_F32, 1, n[1], 0), y = output(b, n[0], n[1]);
    lm_tensor x = dense(b, LM_F32, n[0], n[1], n[2]), z = dense(b, b->dtype, n[0], n[1], 0);
    LM_COMPUTE(b->device, "y = row * column + upright - one; x = x * wide_row", y, x, row, wide_row, column, upright,
               one);
    LM_COMPUTE(b->device, "z = z * one + x", x, z, one);
    LM_COMPUTE(b->device, "upright = upright * one; column = upright + column", upright, column, one);
    LM_COMPUTE(b->device, "upright = upright + one", upright, one);
    LM_COMPUTE(b->device, "one = one * one + 2", one);
}

/* The sizes are rows, cols and offset. The formulas are plain copies, to and from fp32. */
static void formula_copies(lm_bench *b, const int64_t *n) {
    for (int i = 0; i < 3; i++) {
        lm_tensor from = shifted(b, i == 2 ? LM_F32 : b->dtype, n[0], n[1], n[2]);
        lm_tensor to = shifted(b, i == 1 ? LM_F32 : b->dtype, n[0], n[1], 0), same = to;
        LM_COMPUTE(b->device, "to = from", to, from);
        LM_COMPUTE(b->device, "to = same", to, same);
    }
    lm_tensor to = output(b, n[0], n[1]), row = input(b, 1, n[1], 1);
    LM_COMPUTE(b->device, "to = row", to, row);
}

/* The sizes are rows and cols. The formulas have tensors under two names, a swap, and stores that need no
 * arithmetic. */
static void formula_aliases(lm_bench *b, const int64_t *n) {
    lm_tensor x = input(b, n[0], n[1], 1), y = input(b, n[0], n[1], 1), same = x;
    lm_tensor old = output(b, n[0], n[1]), constant = output(b, n[0], n[1]);
    LM_COMPUTE(b->device, "t = x; x = y; y = t", x, y);
    LM_COMPUTE(b->device, "x = 2 * same + 1; y = y - same * x; old = same", x, y, old, same);
    LM_COMPUTE(b->device, "constant = 0.3", constant);
}

/* The sizes are rows and cols. Every operation runs with numbers in every position, and with equal or zero operands. */
static void formula_operations(lm_bench *b, const int64_t *n) {
    static const char *const texts[] = {
        "out = sqrt(abs(x)) + 3 * sign(t) + sign(t - y)",
        "out = x / (y + 2) - 2 / (x - 2) + (1 - y) / 3",
        "out = min(x, y) + 3 * max(x, y) + min(0.1, x) * max(y, -0.2)",
        "out = (x < t) + 2 * (x <= t) + 4 * (x == t) + 8 * (y > t) + 16 * (y >= t) + 32 * (0 < t) + 64 * (t == 0)",
        "out = (t ? x : y) + (x < y ? 2 : y) + (y < 0 ? x : -3)",
        ("out = (x + 1) * ((x + 2) * ((x + 3) * ((x + 4) * ((x + 5) * ((x + 6) * ((y + 1) * ((y + 2) * ((y + 3) * "
         "((y + 4) * ((y + 5) * ((y + 6) * (t * x - y)))))))))))) / 1e6"),
    };
    lm_tensor x = input(b, n[0], n[1], 1), y = input(b, n[0], n[1], 1), t = output(b, n[0], n[1]);
    LM_COMPUTE(b->device, "t = y > 0.5 ? x : y > 0 ? 0 : y", t, x, y);
    for (int i = 0; i < LM_COUNT_OF(texts); i++) {
        lm_tensor out = output(b, n[0], n[1]);
        LM_COMPUTE(b->device, texts[i], out, x, y, t);
    }
}

/* The sizes are rows and cols. The arguments range from where tanh is all but linear to where it is 1. */
static void formula_tanh(lm_bench *b, const int64_t *n) {
    static const double spreads[] = {1e-20, 1e-3, 0.4, 3, 200};
    for (int i = 0; i < LM_COUNT_OF(spreads); i++) {
        lm_tensor x = lm_bench_input(b, LM_F32, n[0], n[1], spreads[i]);
        LM_COMPUTE(b->device, "x = tanh(x)", x);
    }
}

/* The sizes are rows and cols. The arguments cover each function's whole range, and the points where it is not finite
 * or not defined. */
static void formula_exp_log_pow(lm_bench *b, const int64_t *n) {
    lm_tensor x = input(b, n[0], n[1], 1), y = input(b, n[0], n[1], 1);
    static const char *const texts[] = {
        "out = exp(x)",
        "out = exp(80 * x) * exp(-80 * x)",
        "out = log(exp(80 * x))",
        "out = log(1 + abs(x))",
        "out = pow(abs(x) + 0.5, 3 * y)",
        "out = pow(x, 3) + pow(y, 2) + pow(2, x)",
        "z = 0 * x; out = exp(z - 200) + (exp(z + 200) > 3e38) + 2 * (log(z) < -3e38) + 4 * pow(z, z)",
        "t = log(x); u = pow(y, 0.5); out = (t == t) + 2 * (u == u)",
    };
    for (int i = 0; i < LM_COUNT_OF(texts); i++) {
        lm_tensor out = output(b, n[0], n[1]);
        LM_COMPUTE(b->device, texts[i], out, x, y);
    }
}

/* This reduces the whole, the columns and the rows, into unaligned views. */
static void summarize_all_ways(lm_bench *b, lm_tensor x, lm_summary summary) {
    lm_tensor outs[] = {lm_bench_output(b, LM_F32, 1, 1), shifted(b, LM_F32, 1, x.cols, 1),
                        summary == LM_NORM ? lm_column(shifted(b, LM_F32, 1, x.rows, 1))
                                           : lm_bench_output(b, LM_F32, x.rows, 1)};
    for (int i = 0; i < LM_COUNT_OF(outs); i++)
        b->device->summarize(b->device, outs[i], x, summary);
}

/* The sizes are rows, cols and offset. */
static void summaries(lm_bench *b, const int64_t *n) {
    lm_tensor x = shifted(b, b->dtype, n[0], n[1], n[2]);
    for (lm_summary summary = LM_SUM; summary <= LM_LARGEST_MAGNITUDE; summary++)
        summarize_all_ways(b, x, summary);
}

/* The sizes are rows and cols. */
static void extreme_norms(lm_bench *b, const int64_t *n) {
    for (int i = 0; i < 2; i++) {
        lm_tensor x = input(b, n[0], n[1], i == 0 ? 1e30 : 1e-25);
        b->device->summarize(b->device, output(b, 1, 1), x, LM_NORM);
        b->device->summarize(b->device, output(b, 1, n[1]), x, LM_NORM);
        b->device->summarize(b->device, output(b, n[0], 1), x, LM_NORM);
    }
}

/* The sizes are rows, cols and indices. The last element is listed first, and every seventh index is -1. */
static void gather_and_scatter(lm_bench *b, const int64_t *n) {
    enum { PRIME = 7919 };
    int64_t elements = n[0] * n[1];
    int32_t *indices = lm_alloc(n[2], sizeof *indices);
    for (int64_t i = 0; i < n[2]; i++)
        indices[i] = i % 7 == 3 ? -1 : (int32_t)(elements - 1 - i * PRIME % elements);
    lm_tensor at = lm_bench_indices(b, indices, n[2], 0), values = shifted(b, LM_F32, 1, n[2], 1);
    lm_tensor matrices[] = {shifted(b, LM_F32, n[0], n[1], 0), dense(b, LM_F32, n[0], n[1], 1)};
    free(indices);
    for (int i = 0; i < LM_COUNT_OF(matrices); i++) {
        const lm_sparse_job gathers[] = {{output(b, 1, n[2]), matrices[i], at, 0}, {values, matrices[i], at, 0.5f}};
        b->device->gather(b->device, gathers, LM_COUNT_OF(gathers));
    }
    const lm_sparse_job scatters[] = {{values, matrices[0], at, -0.75f}, {values, matrices[1], at, 0.5f}};
    b->device->scatter_add(b->device, scatters, LM_COUNT_OF(scatters));
}

/* The sizes are rows and cols. The mask has a full word, an empty one and the last element, and two values are spare.
 */
static void gather_and_scatter_by_mask(lm_bench *b, const int64_t *n) {
    int64_t elements = n[0] * n[1], word_count = lm_bit_mask_words(elements), count = 0;
    int32_t *indices = lm_alloc(elements, sizeof *indices), *words = lm_alloc(word_count, sizeof *words);
    for (int32_t i = 0; i < elements; i++)
        if (i < LM_MASK_BITS || i == elements - 1 || (i >= 2 * LM_MASK_BITS && i % 7 * (i % 5) % 3 != 0))
            indices[count++] = i;
    lm_bit_mask_add(words, word_count, indices, count);
    lm_tensor mask = lm_bench_indices(b, words, word_count, 0), values = shifted(b, LM_F32, 1, count + 2, 1);
    lm_tensor matrix = shifted(b, LM_F32, n[0], n[1], 0);
    free(indices);
    free(words);
    b->device->gather(b->device, &(lm_sparse_job){values, matrix, mask, 0.5f, true}, 1);
    b->device->scatter_add(b->device, &(lm_sparse_job){values, matrix, mask, -0.75f, true}, 1);
}

/* The sizes are rows, cols and depth. All four transpositions run, overwriting and adding to both types of result. */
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

/* At an offset of 0, only the rows after the first are unaligned. A single column has a stride of 1. */
static lm_tensor unaligned(lm_bench *b, lm_dtype dtype, int64_t rows, int64_t cols, int64_t offset) {
    return (offset == 0 || cols == 1 || b->count % 2 ? dense : shifted)(b, dtype, rows, cols, offset);
}

/* The sizes are rows, cols, depth and offset. */
static void unaligned_matmul(lm_bench *b, const int64_t *n) {
    for (int i = 0; i < 4; i++) {
        lm_product product = {.transpose_a = i / 2, .transpose_b = i % 2, .alpha = 0.5f, .beta = i == 0 ? 0 : 1};
        lm_tensor left = unaligned(b, b->dtype, n[i / 2 ? 2 : 0], n[i / 2 ? 0 : 2], n[3]);
        lm_tensor right = unaligned(b, b->dtype, n[i % 2 ? 1 : 2], n[i % 2 ? 2 : 1], n[3]);
        b->device->matmul(b->device, unaligned(b, i < 2 ? b->dtype : LM_F32, n[0], n[1], n[3]), left, right, product);
    }
}

/* The sizes are rows and cols. One call has three tensors, for three steps from zero moments. */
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

/* This holds one moment of a case with 8-bit moments, on the host. */
typedef struct {
    bool is_signed;
    double beta;
    lm_rounding rounding;
    float book[LM_CODES], *scales;
    uint8_t *codes;
} coded_moment;

static coded_moment seeded_moment(bool is_signed, double beta, int64_t count, int64_t block) {
    /* The draws cross 2^32, where their key changes. */
    lm_rounding rounding = {true, 5 + is_signed, UINT32_MAX - 300};
    coded_moment moment = {is_signed, beta, rounding, .scales = lm_alloc(count, sizeof(float)),
                           .codes = lm_alloc(count, 1)};
    lm_codebook(moment.book, is_signed);
    for (int64_t i = 0; i < count; i++) {
        moment.codes[i] = (uint8_t)lm_random_bits(is_signed, i);
        moment.scales[i / block] = i / block == 1 ? 0 : 0.5f + lm_uniform(2 + is_signed, i / block);
    }
    return moment;
}

static double old_moment(const coded_moment *moment, int64_t i, int64_t block) {
    return moment->book[moment->codes[i]] * moment->scales[i / block];
}

/* A tie is a magnitude at which this draw starts to round up. The nearest one may lie in the gap on either side. */
static double distance_to_tie(const coded_moment *moment, int64_t i, double scale, double value) {
    int64_t draw = moment->rounding.first_draw + i;
    double up = lm_code_draw(lm_rounding_key(moment->rounding.key, draw), (uint32_t)draw), distance = INFINITY;
    const float *book = moment->book;
    int zero = lm_zero_code(moment->is_signed), below = zero;
    for (int step = LM_CODES / 2; step > 0; step /= 2)
        if (below + step < LM_CODES - 1 && scale * book[below + step] <= fabs(value)) below += step;
    for (int64_t code = lm_max(below - 1, zero); code <= lm_min(below + 1, LM_CODES - 2); code++)
        distance = fmin(distance, fabs(fabs(value) - scale * (up * book[code] + (1 - up) * book[code + 1])));
    return distance;
}

/* Devices may round a moment near a tie to different codes, so such elements get a gradient that is not finite. A
 * block's largest is never one of them. Every other code must then be the reference's. */
static bool avoid_ties(float *gradients, const coded_moment *moment, int64_t first, int64_t end,
                       const lm_adam_8bit_job *job) {
    double moments[LM_LARGEST_CODE_BLOCK] = {0}, slack[LM_LARGEST_CODE_BLOCK] = {0}, largest = 0;
    bool changed = false;
    for (int64_t i = first; i < end; i++) {
        double g = job->adam.gradient_scale * gradients[i], kept = moment->beta * old_moment(moment, i, job->block);
        double added = (1 - moment->beta) * (moment->is_signed ? g : g * g);
        moments[i - first] = isfinite(g) ? kept + added : 0;
        slack[i - first] = isfinite(g) ? 2e-5 * (fabs(kept) + fabs(added)) : 0;
        largest = fmax(largest, fabs(moments[i - first]));
    }
    for (int64_t i = 0; i < end - first; i++)
        if (fabs(moments[i]) < largest && distance_to_tie(moment, first + i, largest, moments[i]) < slack[i])
            gradients[first + i] = NAN, changed = true;
    return changed;
}

static lm_tensor uploaded(lm_bench *b, lm_tensor x, const void *values) {
    b->device->upload(b->device, x, values);
    return x;
}

/* The sizes are rows, cols and block. One step starts from moments of every size. The second block is all zeros. */
static void adam_8bit(lm_bench *b, const int64_t *n) {
    static const float not_finite[] = {NAN, INFINITY, -INFINITY};
    int64_t count = n[0] * n[1], block = n[2], blocks = lm_ceil_div(count, block);
    lm_adam_8bit_job job = {{.gradient_scale = 0.7,
                             .beta1 = 0.8,
                             .beta2 = 0.6,
                             .decay = 0.99,
                             .step_size = 0.05,
                             .root_scale = 3,
                             .eps = 0.03},
                            .block = block};
    coded_moment m = seeded_moment(true, job.adam.beta1, count, block),
                 v = seeded_moment(false, job.adam.beta2, count, block);
    job.adam.m_rounding = m.rounding;
    job.adam.v_rounding = v.rounding;
    float *gradients = lm_alloc(count, sizeof *gradients);
    for (int64_t i = 0; i < count; i++) {
        double size = i % 2 ? 4 * old_moment(&m, i, block) : sqrt(old_moment(&v, i, block));
        gradients[i] = i % 97 == 50 ? not_finite[i % 3] : (float)(size * (4 * lm_uniform(4, i) - 2));
    }
    for (int64_t first = 0; first < count; first += block) {
        int64_t end = lm_min(count, first + block);
        while (avoid_ties(gradients, &m, first, end, &job) || avoid_ties(gradients, &v, first, end, &job)) {
        }
    }
    job.adam.weight = lm_bench_input(b, LM_F32, n[0], n[1], 1);
    job.adam.gradient = uploaded(b, lm_bench_scratch(b, n[0], n[1]), gradients);
    job.adam.m = uploaded(b, lm_bench_output(b, LM_U8, n[0], n[1]), m.codes);
    job.adam.v = uploaded(b, lm_bench_output(b, LM_U8, n[0], n[1]), v.codes);
    job.m_scales = uploaded(b, lm_bench_output(b, LM_F32, 1, blocks), m.scales);
    job.v_scales = uploaded(b, lm_bench_output(b, LM_F32, 1, blocks), v.scales);
    if (b->dtype != LM_F32) job.adam.rounded = output(b, n[0], n[1]);
    b->device->adam_8bit(b->device, &job, 1);
    void *arrays[] = {gradients, m.codes, m.scales, v.codes, v.scales};
    for (int i = 0; i < LM_COUNT_OF(arrays); i++)
        free(arrays[i]);
}

/* Each of a formula's operations but tanh is correctly rounded, so that every device has the same fp32 bits. */
#define EXACT 1e-30

const lm_case lm_tensor_cases[] = {
    {"fill, one value", fill, {1, 1}, 1e-6},
    {"fill, odd", fill, {131, 173}, 1e-6},
    {"fill, one long row", fill, {1, 40001}, 1e-6},
    {"compute, stochastic rounding, one value", stochastic_rounding, {1, 1}, EXACT, .fp32_only = true},
    {"compute, stochastic rounding, odd", stochastic_rounding, {131, 173}, EXACT, .fp32_only = true},
    {"compute, stochastic rounding, one long row, unaligned",
     stochastic_rounding,
     {1, 20011, 1},
     EXACT,
     .fp32_only = true},
    {"compute, stochastic rounding, extremes", round_extremes, {301}, EXACT, .fp32_only = true},
    {"sums, small", sums, {3, 7}, 1e-12, .fp32_only = true},
    {"sums, tall", sums, {4099, 5}, 1e-12, .fp32_only = true},
    {"sums, one long row", sums, {1, 100003}, 1e-12, .fp32_only = true},
    {"sums, more jobs than a launch takes", many_sums, {61, 149}, 1e-12, .fp32_only = true},
    {"sums, more than a wave of blocks", sums, {1, 1000003}, 1e-12, .fp32_only = true},
    {"compute, one value", formula_step, {1, 1}, EXACT},
    {"compute, odd", formula_step, {19, 173}, EXACT},
    {"compute, unaligned", formula_step, {11, 301, 1}, EXACT},
    {"compute, one long row", formula_step, {1, 20011, 2}, EXACT},
    {"compute, tall and narrow", formula_step, {1031, 3}, EXACT},
    {"compute, repeated operands", formula_repeats, {13, 272}, EXACT},
    {"compute, repeated operands, unaligned", formula_repeats, {67, 261, 3}, EXACT},
    {"compute, repeated operands, narrow", formula_repeats, {1031, 16}, EXACT},
    {"compute, copies", formula_copies, {11, 301, 1}, EXACT},
    {"compute, aliased operands", formula_aliases, {3, 531}, EXACT},
    {"compute, every operation", formula_operations, {3, 347}, EXACT},
    {"compute, tanh", formula_tanh, {1, 1001}, 5e-7, .fp32_only = true},
    {"compute, exp, log and pow", formula_exp_log_pow, {1, 1001}, 1e-6, .fp32_only = true},
    {"summarize, one value", summaries, {1, 1}, 2e-7},
    {"summarize, odd", summaries, {131, 173}, 2e-7},
    {"summarize, unaligned", summaries, {13, 1101, 1}, 2e-7},
    {"summarize, tall and narrow", summaries, {4099, 3}, 2e-7},
    {"summarize, long rows", summaries, {2, 17011}, 2e-7},
    {"summarize, squares beyond fp32", extreme_norms, {37, 45}, 2e-7, .fp32_only = true},
    {"gather and scatter_add, one value", gather_and_scatter, {1, 1, 1}, 2e-7, .fp32_only = true},
    {"gather and scatter_add, odd", gather_and_scatter, {131, 173, 17001}, 2e-7, .fp32_only = true},
    {"gather and scatter_add, bit mask", gather_and_scatter_by_mask, {131, 173}, 2e-7, .fp32_only = true},
    {"matmul, one value", matmul, {1, 1, 1}, 1e-6},
    {"matmul, odd", matmul, {7, 13, 37}, 2e-6},
    {"matmul, one row", matmul, {1, 301, 131}, 2e-6},
    {"matmul, tall tiles", matmul, {211, 45, 67}, 2e-6},
    {"matmul, wide tiles", matmul, {3, 1365, 129}, 2e-6},
    {"matmul, deep", matmul, {17, 19, 2731}, 5e-6, .fp32_only = true},
    /* Tensor cores truncate their fp32 sum after every 16 terms, so up to 171 times 2^-23 is lost here. */
    {"matmul, deep, with truncated sums", matmul, {17, 19, 2731}, 2.5e-5},
    {"matmul, aligned widths and ragged rows", matmul, {131, 128, 96}, 2e-6},
    {"matmul, tall and deep", matmul, {4200, 3, 257}, 5e-6, .fp32_only = true},
    {"matmul, many tiles", matmul, {389, 256, 128}, 2e-6},
    {"matmul, unaligned", unaligned_matmul, {19, 24, 35, 3}, 2e-6},
    {"matmul, rank of 3 in the depth", unaligned_matmul, {32, 48, 3}, 2e-6},
    {"matmul, rank of 3 in the result", unaligned_matmul, {32, 3, 48}, 2e-6},
    {"matmul, unaligned, depth of 1", unaligned_matmul, {37, 21, 1, 1}, 2e-6},
    {"matmul, unaligned, one row", unaligned_matmul, {1, 21, 37, 1}, 2e-6},
    {"matmul, unaligned, one column", unaligned_matmul, {21, 1, 37, 1}, 2e-6},
    {"adam, odd", adam, {67, 131}, 1e-6},
    {"adam, vectors", adam, {1, 1001}, 1e-6},
    {"adam_8bit, less than a block", adam_8bit, {1, 5, 256}, 1e-6},
    {"adam_8bit, odd", adam_8bit, {67, 131, 256}, 1e-6},
    {"adam_8bit, large blocks", adam_8bit, {53, 332, 2048}, 1e-6},
    {"adam_8bit, narrow", adam_8bit, {701, 3, 768}, 1e-6},
    {NULL},
};
