/* The CPU's attention at the edges of its tiles and of its products' blocks, in each instruction set and type, against
 * the reference loops. The cases are those of the one list, at other sizes. */
#include "tests/support/testing.h"

#include "common/self_test/cases.h"
#include "kernels/cpu/internal.h"

static const lm_comm ALONE = {.world_size = 1, .local_world_size = 1, .cores = 1};

static lm_device reference, cpus[LM_VECTORS_AVX512 + 1];
static int cpu_count;

static int open_devices(void **state) {
    (void)state;
    lm_reference_open(&reference, &ALONE);
    for (; cpu_count <= lm_min(lm_cpu_vector_level(), LM_VECTORS_AVX512); cpu_count++)
        if (!lm_cpu_open(&cpus[cpu_count], &ALONE, 1, (lm_vector_level)cpu_count)) return -1;
    return 0;
}

static int close_devices(void **state) {
    (void)state;
    for (int i = 0; i < cpu_count; i++)
        cpus[i].close(&cpus[i]);
    return 0;
}

/* The first case whose name starts so, with two query heads on one key head, and this length in the last sequence. */
static lm_case resized(const char *prefix, int64_t head_dim, int64_t length) {
    int index = 0;
    while (strncmp(lm_case_at(index)->name, prefix, strlen(prefix)) != 0)
        assert_non_null(lm_case_at(++index));
    const lm_case *c = lm_case_at(index);
    return (lm_case){prefix, c->run, {2, 1, head_dim, 1, 2, length}, c->tolerance, c->inner_roundings};
}

/* NaN in the scratch shows any use of what a tile has not written. */
static void check(lm_case c, lm_dtype dtype) {
    lm_bench wanted = lm_case_result(&c, dtype, &reference);
    for (lm_device *cpu = cpus; cpu < cpus + cpu_count; cpu++) {
        memset(((lm_cpu *)cpu->state)->scratch, 0xff, sizeof(lm_scratch));
        lm_bench got = lm_case_result(&c, dtype, cpu);
        double error = lm_case_result_error(&c, &got, &wanted);
        lm_case_result_free(&got);
        if (!(error <= 1))
            fail_msg("%s: head of %d, length %d, in %s on %s: %g times the tolerance", c.name, (int)c.sizes[2],
                     (int)c.sizes[5], lm_float_dtype_names[dtype], cpu->description, error);
    }
    lm_case_result_free(&wanted);
}

/* Tiles have 64 queries, by 96 keys before the diagonal and 16 along it. 192 keys are the first to end with a whole
 * tile of 96. */
static void lengths_around_each_tile_agree(void **state) {
    (void)state;
    static const int64_t edges[] = {16, 32, 48, 64, 80, 128, 192, 256};
    for (size_t i = 0; i < sizeof edges / sizeof *edges; i++)
        for (int64_t length = edges[i] - 1; length <= edges[i] + 1; length++) {
            lm_dtype dtype = (lm_dtype)((length + (int64_t)i) % (LM_F16 + 1));
            check(resized("attention", 6, length), dtype);
            check(resized("attention with dropout", 6, length), dtype);
        }
}

/* Keys and a head's width are each the rows of some product, in blocks of 6, 4 and 1. The width is also the columns of
 * others, in blocks of up to 4 vectors, and a side of the transposed squares. */
static void each_remainder_of_a_block_agrees(void **state) {
    (void)state;
    for (int64_t head_dim = 2; head_dim <= 130; head_dim += 2)
        for (lm_dtype dtype = LM_F32; dtype <= LM_F16; dtype++)
            check(resized("attention", head_dim, 1 + head_dim / 2 % 19), dtype);
}

enum { HEAD = 6, LENGTH = 131 };

typedef struct {
    int part; /* q, k, v or d_out */
    int64_t row;
    double value;
} plant;

/* Whether d_qkv[row, part] has a value that is not finite, after one value of the inputs is replaced. */
static void find_overflows(bool found[LENGTH][3], lm_device *device, plant p) {
    lm_bench b = {.device = device, .dtype = LM_F16};
    lm_attention_args a = {.max_seqlen = LENGTH, .heads = 1, .kv_heads = 1, .head_dim = HEAD};
    a.cu_seqlens = lm_bench_indices(&b, (const int32_t[]){0, LENGTH}, 2, 0);
    a.qkv = input(&b, LENGTH, 3L * HEAD, 1);
    a.out = output(&b, LENGTH, HEAD);
    a.log_sum_exp = lm_bench_output(&b, LM_F32, LENGTH, 1);
    a.scratch = lm_bench_scratch(&b, LENGTH, 1);
    lm_tensor d_out = input(&b, LENGTH, HEAD, 1), d_qkv = input(&b, LENGTH, 3L * HEAD, 0);
    lm_host_set(lm_element(p.part < 3 ? a.qkv : d_out, p.row, p.part % 3 * (int64_t)HEAD), LM_F16, 0, p.value);
    device->attention(device, &a);
    device->attention_backward(device, d_qkv, d_out, &a);
    for (int64_t row = 0; row < LENGTH; row++)
        for (int64_t col = 0; col < d_qkv.cols; col++)
            found[row][col / HEAD] |= !isfinite(lm_host_get(lm_element(d_qkv, row, col), LM_F16, 0));
    for (int i = 0; i < b.count; i++)
        device->release(device, b.frames[i].data,
                        b.frames[i].rows * b.frames[i].stride * lm_dtype_bytes(b.frames[i].dtype));
}

/* A masked weight of 0 may spread it further than the reference loops do, but nothing may hide it. */
static void check_plant(plant p) {
    bool wanted[LENGTH][3] = {0};
    find_overflows(wanted, &reference, p);
    assert_true(wanted[p.row][0]);
    for (lm_device *cpu = cpus; cpu < cpus + cpu_count; cpu++) {
        bool got[LENGTH][3] = {0};
        find_overflows(got, cpu, p);
        for (int row = 0; row < LENGTH; row++)
            for (int part = 0; part < 3; part++)
                if (wanted[row][part] && !got[row][part])
                    fail_msg("%g in row %d of input %d is lost from row %d of gradient %d on %s", p.value, (int)p.row,
                             p.part, row, part, cpu->description);
    }
}

/* Loss scaling finds an overflow by what it leaves in the gradients. */
static void infinity_and_nan_reach_the_gradients(void **state) {
    (void)state;
    static const int64_t rows[] = {1, 79, LENGTH - 1}; /* the reference makes NaN of a first score of -inf */
    for (int part = 0; part < 4; part++)
        for (size_t i = 0; i < sizeof rows / sizeof *rows; i++) {
            check_plant((plant){part, rows[i], INFINITY});
            check_plant((plant){part, rows[i], NAN});
        }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(lengths_around_each_tile_agree),
        cmocka_unit_test(each_remainder_of_a_block_agrees),
        cmocka_unit_test(infinity_and_nan_reach_the_gradients),
    };
    return cmocka_run_group_tests(tests, open_devices, close_devices);
}
