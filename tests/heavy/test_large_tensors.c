/* The CPU's operations on tensors of more than 2^31 elements; under a launcher, its transfers.
 *
 * Such a tensor is folded: its two ends have pages of their own, and all between is one small stretch of memory, mapped
 * again and again. The far end, which lies across element 2^31 or beyond it, is compared with a small run. */
#include "tests/support/testing.h"

#include <math.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/self_test/cases.h"
#include "kernels/cpu/cpu.h"

enum { FOLD_BYTES = 8 << 20, TAIL = 100003, MOST_MAPPINGS = 16, SKIPPED_STATUS = 77 };

static const int64_t FLAT = ((int64_t)1 << 31) + TAIL / 2;

static lm_comm comm;
static lm_device device;
static struct {
    void *start;
    size_t bytes;
} mappings[MOST_MAPPINGS];
static int mapping_count;
static bool skipped;

static void *reserve(lm_device *unused, int64_t bytes) {
    (void)unused;
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if ((intptr_t)memory == -1) {
        print_message("this machine will not reserve %lld bytes of address space\n", (long long)bytes);
        skipped = true;
        skip();
    }
    return memory;
}

static void unreserve(lm_device *unused, void *memory, int64_t bytes) {
    (void)unused;
    munmap(memory, bytes);
}

/* Zeros. At least FOLD_BYTES at each end are its own. */
static lm_tensor folded(lm_dtype dtype, int64_t rows, int64_t cols) {
    int64_t bytes = rows * cols * lm_dtype_bytes(dtype);
    char *memory = reserve(NULL, bytes);
    assert_true(mapping_count < MOST_MAPPINGS);
    mappings[mapping_count].start = memory;
    mappings[mapping_count++].bytes = bytes;
    int fold = memfd_create("fold", 0);
    assert_int_equal(ftruncate(fold, FOLD_BYTES), 0);
    for (int64_t at = FOLD_BYTES; at + 2 * (int64_t)FOLD_BYTES <= bytes; at += FOLD_BYTES)
        assert_ptr_equal(
            mmap(memory + at, FOLD_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED | MAP_POPULATE, fold, 0),
            memory + at);
    close(fold);
    return (lm_tensor){memory, dtype, rows, cols, cols};
}

static int unmap_all(void **state) {
    (void)state;
    for (; mapping_count > 0; mapping_count--)
        munmap(mappings[mapping_count - 1].start, mappings[mapping_count - 1].bytes);
    return 0;
}

static lm_tensor tail_of(lm_tensor x) {
    return x.rows == 1 ? lm_cols(x, x.cols - TAIL, TAIL) : lm_rows(x, x.rows - 3, 3);
}

/* Seeds the tail, and gives a small tensor that equals it. */
static lm_tensor seeded_tail(lm_tensor x, uint64_t key) {
    lm_tensor tail = tail_of(x), small = folded(x.dtype, tail.rows, tail.cols);
    device.fill_uniform(&device, tail, key, 0.5f, 4);
    device.fill_uniform(&device, small, key, 0.5f, 4);
    return small;
}

static void expect_equal(lm_tensor got, lm_tensor wanted) {
    assert_int_equal(got.rows * got.cols, wanted.rows * wanted.cols);
    assert_memory_equal(got.data, wanted.data, got.rows * got.cols * lm_dtype_bytes(got.dtype));
}

static void expect_close(lm_tensor got, lm_tensor wanted, double tolerance) {
    for (int64_t i = 0; i < wanted.rows * wanted.cols; i++) {
        double value = lm_host_get(wanted.data, wanted.dtype, i);
        assert_true(value != 0);
        expect_near(lm_host_get(got.data, got.dtype, i), value, tolerance * fabs(value));
    }
}

static void every_case_passes_with_rows_far_apart(void **state) {
    (void)state;
    lm_device sparse, reference;
    assert_true(lm_cpu_open(&sparse, &comm, 2, lm_cpu_vector_level()));
    lm_reference_open(&reference, &comm);
    sparse.allocate = reserve;
    sparse.release = unreserve;
    for (int i = 0; lm_case_at(i); i++)
        for (lm_dtype dtype = LM_F32; dtype <= (lm_case_at(i)->fp32_only ? LM_F32 : LM_BF16); dtype++) {
            lm_case far = *lm_case_at(i);
            far.reach = (int64_t)1 << 32;
            double error = lm_case_error(&far, dtype, &sparse, &reference);
            if (!(error <= 1)) fail_msg("%s: %g times the tolerance", far.name, error);
        }
    sparse.close(&sparse);
}

static void a_flat_tensor_is_filled_and_summed(void **state) {
    (void)state;
    lm_tensor x = folded(LM_F32, 1, FLAT), out = folded(LM_F32, 1, 1);
    double sum = 0, squares = 0;
    device.fill(&device, x, 2);
    device.fill(&device, tail_of(x), -3);
    const lm_sum_job jobs[] = {{{&sum, LM_F64, 1, 1, 1}, x, false}, {{&squares, LM_F64, 1, 1, 1}, x, true}};
    device.add_sums(&device, jobs, 2);
    device.summarize(&device, out, x, LM_LARGEST_MAGNITUDE);
    expect_near(sum, 2.0 * (double)(FLAT - TAIL) - 3.0 * TAIL, 0);
    expect_near(squares, 4.0 * (double)(FLAT - TAIL) + 9.0 * TAIL, 0);
    expect_near(*(float *)out.data, 3, 0);
    device.fill(&device, x, 0);
    expect_equal(tail_of(x), folded(LM_F32, 1, TAIL));
    device.fill(&device, x, 5);
    expect_near(lm_host_get(x.data, LM_F32, FLAT - 1), 5, 0);
}

static void a_flat_tensor_is_computed_and_rounded(void **state) {
    (void)state;
    lm_tensor x = folded(LM_F32, 1, FLAT), y = folded(LM_BF16, 1, FLAT);
    lm_tensor small_x = seeded_tail(x, 1), small_y = folded(LM_BF16, 1, TAIL);
    const lm_formula copies[] = {lm_copy_formula(y, x, (lm_rounding){true, 2, FLAT}),
                                 lm_copy_formula(small_y, small_x, (lm_rounding){true, 2, 2 * FLAT - TAIL})};
    device.compute(&device, copies, 2);
    expect_equal(tail_of(y), small_y);
    LM_COMPUTE(&device, "y = 3 * x + y", x, y);
    LM_COMPUTE(&device, "small_y = 3 * small_x + small_y", small_x, small_y);
    expect_equal(tail_of(y), small_y);
    LM_COMPUTE(&device, "x = y", x, y);
    expect_close(tail_of(x), small_y, 0);
}

static void a_flat_tensor_takes_a_step_of_adam(void **state) {
    (void)state;
    lm_adam_job jobs[2] = {
        {.gradient_scale = 1, .beta1 = 0.9, .beta2 = 0.99, .decay = 0.9, .step_size = 0.1, .root_scale = 1, .eps = 1}};
    jobs[1] = jobs[0];
    jobs[1].weight = seeded_tail(jobs[0].weight = folded(LM_F32, 1, FLAT), 1);
    jobs[1].m = seeded_tail(jobs[0].m = folded(LM_F32, 1, FLAT), 2);
    jobs[1].v = seeded_tail(jobs[0].v = folded(LM_F32, 1, FLAT), 3);
    jobs[1].gradient = seeded_tail(jobs[0].gradient = folded(LM_F32, 1, FLAT), 4);
    jobs[1].rounded = seeded_tail(jobs[0].rounded = folded(LM_BF16, 1, FLAT), 5);
    device.adam(&device, jobs, 2);
    expect_equal(tail_of(jobs[0].weight), jobs[1].weight);
    expect_equal(tail_of(jobs[0].m), jobs[1].m);
    expect_equal(tail_of(jobs[0].v), jobs[1].v);
    expect_equal(tail_of(jobs[0].rounded), jobs[1].rounded);
}

static void the_last_of_512_x_256_rows_of_logits_match_a_small_run(void **state) {
    (void)state;
    enum { ROWS = 512 * 256, CLASSES = 32000 };
    lm_tensor logits = folded(LM_BF16, ROWS, CLASSES), small = seeded_tail(logits, 1);
    lm_tensor targets = folded(LM_I32, 1, ROWS), losses = folded(LM_F32, 1, ROWS), few_losses = folded(LM_F32, 1, 3);
    for (int i = 0; i < ROWS; i++)
        ((int32_t *)targets.data)[i] = i % CLASSES;
    device.cross_entropy(&device, losses, logits, targets, CLASSES, 0.5f, 0);
    device.cross_entropy(&device, few_losses, small, lm_cols(targets, ROWS - 3, 3), CLASSES, 0.5f, 0);
    expect_close(lm_cols(losses, ROWS - 3, 3), few_losses, 0);
    expect_equal(tail_of(logits), small);
}

static void the_last_rows_of_a_large_table_are_embedded(void **state) {
    (void)state;
    enum { ROWS = (1 << 19) + 2, WIDTH = 4096 };
    int32_t last[] = {ROWS - 3, ROWS - 2, ROWS - 1};
    lm_tensor table = folded(LM_BF16, ROWS, WIDTH), d_table = folded(LM_F32, ROWS, WIDTH);
    lm_tensor wanted = seeded_tail(table, 1), y = folded(LM_BF16, ROWS, WIDTH), tokens = folded(LM_I32, 1, ROWS);
    device.upload(&device, lm_cols(tokens, ROWS - 3, 3), last);
    device.embed(&device, y, table, tokens);
    expect_equal(tail_of(y), wanted);
    device.embed_backward(&device, d_table, y, tokens);
    expect_close(tail_of(d_table), wanted, 0);
}

/* On one thread, so that the library gets the whole of each matrix. */
static void products_reach_the_last_rows(void **state) {
    (void)state;
    enum { ROWS = (1 << 16) + 2, WIDE = 1 << 15, THIN = 2 };
    lm_device one;
    assert_true(lm_cpu_open(&one, &comm, 1, lm_cpu_vector_level()));
    lm_tensor large = folded(LM_F32, ROWS, WIDE), tall = folded(LM_F32, ROWS, THIN), flat = folded(LM_F32, THIN, WIDE);
    lm_tensor few_large = seeded_tail(large, 1), few_tall = seeded_tail(tall, 2), few_flat = folded(LM_F32, THIN, WIDE);
    lm_product plain = {.alpha = 1}, first = {.transpose_a = true, .alpha = 1};
    lm_product second = {.transpose_b = true, .alpha = 1};
    one.matmul(&one, flat, tall, large, first);
    one.matmul(&one, few_flat, few_tall, few_large, first);
    expect_close(flat, few_flat, 1e-6);
    one.matmul(&one, tall, large, flat, second);
    one.matmul(&one, few_tall, few_large, flat, second);
    expect_close(tail_of(tall), few_tall, 1e-4);
    one.matmul(&one, large, tall, flat, plain);
    one.matmul(&one, few_large, tail_of(tall), flat, plain);
    expect_close(tail_of(large), few_large, 1e-6);
    one.close(&one);
}

static void a_product_takes_a_row_that_was_cut_from_a_flat_tensor(void **state) {
    (void)state;
    lm_tensor x = folded(LM_F32, 1, FLAT), dot = lm_cols(x, 0, 1);
    device.fill(&device, tail_of(x), 2);
    device.matmul(&device, dot, tail_of(x), tail_of(x), (lm_product){.transpose_b = true, .alpha = 1});
    expect_near(*(float *)dot.data, 4.0 * TAIL, 0);
}

static void flat_tensors_are_exchanged(void **state) {
    (void)state;
    lm_tensor x = folded(LM_F32, 1, FLAT), y = folded(LM_BF16, 1, FLAT);
    lm_tensor sum = seeded_tail(x, 1), copy = folded(LM_BF16, 1, TAIL);
    int last = comm.world_size - 1;
    if (comm.rank == last) seeded_tail(y, 2);
    device.fill_uniform(&device, copy, 2, 0.5f, 4);
    lm_comm_all_reduce(&comm, sum.data, TAIL, LM_F32, LM_REDUCE_SUM);
    lm_collective transfers[] = {{LM_REDUCE, last, x}, {LM_BROADCAST, last, y}};
    device.wait_collectives(&device, device.start_collectives(&device, transfers, 2));
    if (comm.rank == last) expect_close(tail_of(x), sum, 0);
    expect_equal(tail_of(y), copy);
}

int main(void) {
    const struct CMUnitTest alone[] = {
        cmocka_unit_test(every_case_passes_with_rows_far_apart),
        cmocka_unit_test_teardown(a_flat_tensor_is_filled_and_summed, unmap_all),
        cmocka_unit_test_teardown(a_flat_tensor_is_computed_and_rounded, unmap_all),
        cmocka_unit_test_teardown(a_flat_tensor_takes_a_step_of_adam, unmap_all),
        cmocka_unit_test_teardown(the_last_of_512_x_256_rows_of_logits_match_a_small_run, unmap_all),
        cmocka_unit_test_teardown(the_last_rows_of_a_large_table_are_embedded, unmap_all),
        cmocka_unit_test_teardown(products_reach_the_last_rows, unmap_all),
        cmocka_unit_test_teardown(a_product_takes_a_row_that_was_cut_from_a_flat_tensor, unmap_all),
    };
    const struct CMUnitTest together[] = {cmocka_unit_test_teardown(flat_tensors_are_exchanged, unmap_all)};
    lm_comm_start(&comm);
    if (!lm_cpu_open(&device, &comm, comm.cores, lm_cpu_vector_level())) return 1;
    int failures =
        comm.world_size == 1 ? cmocka_run_group_tests(alone, NULL, NULL) : cmocka_run_group_tests(together, NULL, NULL);
    device.close(&device);
    lm_comm_stop();
    return failures ? 1 : skipped ? SKIPPED_STATUS : 0;
}
