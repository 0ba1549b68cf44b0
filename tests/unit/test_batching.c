/* The recorder gives the bits of running every call in its order on fp32 tensors, in fewer launches. */
#include "tests/support/testing.h"

#include <stdlib.h>

#include "common/runtime/plan.h"
#include "kernels/cpu/cpu.h"
#include "kernels/random.h"
#include "train/step/batching.h"

static const lm_comm ALONE = {.world_size = 1, .local_world_size = 1, .cores = 1};

/* A module has a bf16 tensor of each rounding, an fp32 one, and scratch. */
enum { STOCHASTIC, NEAREST, WIDE, STORED_TENSORS, SCRATCH = STORED_TENSORS, TENSORS };
enum { MODULES = 6, LARGEST_SIDE = 19, ARENA_BYTES = 1 << 20, PROGRAMS = 150, CALLS = 7 };

typedef struct {
    lm_tensor matrices[TENSORS], scalar;
} module;

typedef struct {
    lm_device cpu;
    lm_plan plan;
    lm_recorder recorder;
    lm_tensor arena, stored[MODULES][STORED_TENSORS], expected[MODULES][STORED_TENSORS];
    module direct[MODULES], recorded[MODULES];
} fixture;

static lm_rounding rounding_of(int index, int tensor) {
    return (lm_rounding){tensor == STOCHASTIC, (uint64_t)index, 5 * (int64_t)index};
}

static void copy(fixture *f, lm_tensor to, lm_tensor from, lm_rounding rounding) {
    lm_formula formula = lm_copy_formula(to, from, rounding);
    f->cpu.compute(&f->cpu, &formula, 1);
}

/* Odd modules have padded rows, and even ones do not. */
static void open_fixture(fixture *f) {
    *f = (fixture){0};
    assert_true(lm_cpu_open(&f->cpu, &ALONE, 1, lm_cpu_vector_level()));
    lm_recorder_open(&f->recorder, &f->cpu);
    lm_plan_add(&f->plan, &f->arena, LM_MEMORY_WORKSPACE, LM_U8, 1, ARENA_BYTES);
    for (int i = 0; i < MODULES; i++) {
        int64_t side = i % 2 ? LARGEST_SIDE : 16;
        for (int t = 0; t < TENSORS; t++)
            lm_plan_add(&f->plan, &f->direct[i].matrices[t], LM_MEMORY_WEIGHTS, LM_F32, side, side);
        lm_plan_add(&f->plan, &f->direct[i].scalar, LM_MEMORY_WEIGHTS, LM_F32, 1, 1);
        for (int t = 0; t < STORED_TENSORS; t++) {
            lm_plan_add(&f->plan, &f->stored[i][t], LM_MEMORY_WEIGHTS, t == WIDE ? LM_F32 : LM_BF16, side, side);
            lm_plan_add(&f->plan, &f->expected[i][t], LM_MEMORY_WEIGHTS, t == WIDE ? LM_F32 : LM_BF16, side, side);
        }
        f->recorded[i].matrices[SCRATCH] = lm_recorder_add_scratch(&f->recorder, LM_F32, side, side);
        f->recorded[i].scalar = lm_recorder_add_scratch(&f->recorder, LM_F32, 1, 1);
    }
    expect_ok(lm_plan_commit(&f->plan, &f->cpu, &test_error));
    f->recorder.arena = f->arena;
    for (int i = 0; i < MODULES; i++)
        for (int t = 0; t < STORED_TENSORS; t++) {
            f->cpu.fill_normal(&f->cpu, f->stored[i][t], lm_random_bits((uint64_t)i, (uint64_t)t), 1);
            copy(f, f->direct[i].matrices[t], f->stored[i][t], (lm_rounding){0});
            f->recorded[i].matrices[t] = lm_recorder_bind(&f->recorder, lm_recorder_add_buffers(&f->recorder, 1),
                                                          f->stored[i][t], LM_F32, rounding_of(i, t));
        }
}

static void close_fixture(fixture *f) {
    lm_recorder_close(&f->recorder);
    lm_plan_free(&f->plan);
    f->cpu.close(&f->cpu);
}

/* Makes one call on three different matrices of the module. No call lets a value grow without bound. */
static void random_call(lm_device *device, const module *own, uint64_t draw) {
    uint64_t first = draw % TENSORS, gap = 1 + (draw >> 8) % 2;
    lm_tensor x = own->matrices[first], y = own->matrices[(first + gap) % TENSORS];
    lm_tensor z = own->matrices[(first + 3) % TENSORS], norm = own->scalar;
    lm_tensor row = lm_rows(x, 3, 1), other_row = lm_rows(y, 2, 1);
    float host[LARGEST_SIDE] = {0};
    switch ((draw >> 16) % 11) {
    case 0: LM_COMPUTE(device, "x = 0.9 * x + 0.1 * y", x, y); break;
    case 1: LM_COMPUTE(device, "x = y / 3;  z = z - x", x, y, z); break;
    case 2: LM_COMPUTE(device, "x = x / 3 + other_row", x, other_row); break;
    case 3: LM_COMPUTE(device, "row = row / 3 + other_row", row, other_row); break;
    case 4: device->matmul(device, x, y, z, (lm_product){.alpha = 0.01f, .beta = 0.7f}); break;
    case 5: device->fill(device, x, 0); break;
    case 6: device->fill_uniform(device, x, draw, -1, 1); break;
    case 7:
        device->summarize(device, norm, y, LM_NORM);
        LM_COMPUTE(device, "x = x / (norm + 1)", x, norm);
        break;
    case 8:
        LM_COMPUTE(device, "z = abs(z)", z);
        lm_adam_job job = {x, y, z, own->matrices[(first + 3 - gap) % TENSORS], {0}, 1, 0.9, 0.9, 0.99, 0.1, 1, 0.1};
        device->adam(device, &job, 1);
        break;
    case 9:
        device->download(device, host, other_row);
        double seen = host[1];
        LM_COMPUTE(device, "x = x + seen / 7", x, seen);
        break;
    default: host[2] = 1 / 3.0f; device->upload(device, row, host);
    }
}

static void random_step(lm_device *device, const module *own, uint64_t key) {
    device->fill(device, own->matrices[SCRATCH], 0.3);
    for (uint64_t call = 0; call <= key % CALLS; call++)
        random_call(device, own, lm_random_bits(key, call));
}

static void expect_stored_as_direct(fixture *f) {
    assert_null(f->cpu.failure);
    for (int i = 0; i < MODULES; i++)
        for (int t = 0; t < STORED_TENSORS; t++) {
            lm_tensor stored = f->stored[i][t];
            copy(f, f->expected[i][t], f->direct[i].matrices[t], rounding_of(i, t));
            assert_memory_equal(stored.data, f->expected[i][t].data,
                                (size_t)(stored.rows * stored.stride * lm_dtype_bytes(stored.dtype)));
        }
}

/* The arena holds all modules, one or two, or nothing, and then the device lends the memory. */
static void random_steps_give_the_bits_of_fp32_calls_in_order(void **state) {
    (void)state;
    const int64_t arenas[] = {ARENA_BYTES, 8 << 10, 0};
    for (uint64_t program = 0; program < PROGRAMS; program++) {
        fixture f;
        open_fixture(&f);
        f.recorder.arena.cols = arenas[program % 3];
        f.recorder.prefers_cache = program % 5 == 0;
        for (int i = 0; i < MODULES; i++) {
            uint64_t key = lm_random_bits(program, (uint64_t)i);
            random_step(&f.cpu, &f.direct[i], key);
            random_step(&f.recorder.device, &f.recorded[i], key);
            lm_batching_end_module(&f.recorder);
        }
        lm_batching_flush(&f.recorder);
        expect_stored_as_direct(&f);
        close_fixture(&f);
    }
}

static void (*uncounted_compute)(lm_device *, const lm_formula *, int64_t);
static int launches;

static void counted_compute(lm_device *device, const lm_formula *formulas, int64_t count) {
    launches++;
    uncounted_compute(device, formulas, count);
}

static int launches_with_arena(int64_t bytes) {
    fixture f;
    open_fixture(&f);
    f.recorder.arena.cols = bytes;
    uncounted_compute = f.cpu.compute;
    f.cpu.compute = counted_compute;
    launches = 0;
    for (const module *own = f.recorded; own < f.recorded + MODULES; own++) {
        lm_tensor w = own->matrices[STOCHASTIC], g = own->matrices[WIDE], s = own->matrices[SCRATCH];
        LM_COMPUTE(&f.recorder.device, "s = sign(g)", s, g);
        LM_COMPUTE(&f.recorder.device, "w = w - s / 100", w, s);
        lm_batching_end_module(&f.recorder);
    }
    lm_batching_flush(&f.recorder);
    close_fixture(&f);
    return launches;
}

/* The scratch of two neighbouring modules takes 1,024 and 2,560 bytes. */
static void a_batch_is_as_wide_as_the_arena_allows(void **state) {
    (void)state;
    assert_int_equal(launches_with_arena(ARENA_BYTES), 2);
    assert_int_equal(launches_with_arena(3584), 2 * MODULES / 2);
    assert_int_equal(launches_with_arena(3583), 2 * MODULES);
}

static void only_a_matmul_or_a_read_after_a_write_needs_an_fp32_copy(void **state) {
    (void)state;
    fixture f;
    open_fixture(&f);
    f.recorder.is_dry_run = true;
    lm_device *device = &f.recorder.device;
    lm_tensor w = f.recorded->matrices[STOCHASTIC], m = f.recorded->matrices[NEAREST], g = f.recorded->matrices[WIDE];
    device->summarize(device, f.recorded->scalar, w, LM_NORM);
    LM_COMPUTE(device, "m = m + g;  w = w - m", w, m, g);
    assert_int_equal(lm_batching_discard_module(&f.recorder), 0);
    LM_COMPUTE(device, "m = m + g", m, g);
    LM_COMPUTE(device, "w = w - m", w, m);
    assert_int_equal(lm_batching_discard_module(&f.recorder), lm_arena_bytes(m));
    device->matmul(device, w, m, g, (lm_product){.alpha = 1});
    assert_int_equal(lm_batching_discard_module(&f.recorder), lm_arena_bytes(w) + lm_arena_bytes(m));
    expect_stored_as_direct(&f);
    close_fixture(&f);
}

static void a_wrong_formula_fails_the_device_and_nothing_of_its_batch_runs(void **state) {
    (void)state;
    fixture f;
    open_fixture(&f);
    lm_tensor w = f.recorded[0].matrices[WIDE], other = f.recorded[1].matrices[WIDE];
    LM_COMPUTE(&f.recorder.device, "w = 0 * w", w);
    LM_COMPUTE(&f.recorder.device, "w = w + other", w, other);
    lm_batching_flush(&f.recorder);
    assert_non_null(f.cpu.failure);
    assert_non_null(strstr(f.cpu.failure, "other is [19, 19], but the result is [16, 16]"));
    f.cpu.failure = NULL;
    expect_stored_as_direct(&f);
    close_fixture(&f);
}

static void reading_scratch_that_an_earlier_hook_wrote_fails_the_device(void **state) {
    (void)state;
    for (int by_matmul = 0; by_matmul <= 1; by_matmul++) {
        fixture f;
        open_fixture(&f);
        lm_device *device = &f.recorder.device;
        lm_tensor w = f.recorded->matrices[WIDE], s = f.recorded->matrices[SCRATCH];
        device->matmul(device, s, w, w, (lm_product){.alpha = 1});
        LM_COMPUTE(device, "s = s + w", s, w);
        lm_batching_flush(&f.recorder);
        assert_null(f.cpu.failure);
        if (by_matmul)
            device->matmul(device, w, s, s, (lm_product){.alpha = 1});
        else
            LM_COMPUTE(device, "s = s + w;  w = s", s, w);
        lm_batching_flush(&f.recorder);
        assert_non_null(f.cpu.failure);
        assert_non_null(strstr(f.cpu.failure, "reads scratch"));
        f.cpu.failure = NULL;
        expect_stored_as_direct(&f);
        close_fixture(&f);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(random_steps_give_the_bits_of_fp32_calls_in_order),
        cmocka_unit_test(a_batch_is_as_wide_as_the_arena_allows),
        cmocka_unit_test(only_a_matmul_or_a_read_after_a_write_needs_an_fp32_copy),
        cmocka_unit_test(a_wrong_formula_fails_the_device_and_nothing_of_its_batch_runs),
        cmocka_unit_test(reading_scratch_that_an_earlier_hook_wrote_fails_the_device),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
