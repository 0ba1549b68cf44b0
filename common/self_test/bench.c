/* The bench makes a case's tensors, runs the case, and compares two devices' results. */
#include <math.h>
#include <stdlib.h>

#include "common/base/memory.h"
#include "common/self_test/cases.h"
#include "kernels/random.h"

enum { FRAME_BYTE = 0xff }; /* These bytes are NaN in every float type, and -1 as an index. */

enum { FEWEST_FAR_ROWS = 10 }; /* A row's pitch then stays below the 2 GiB that copies allow. */

static const uint32_t TF32_MASK = 0xffffe000; /* TF32 has fp32's sign and exponent, and 10 bits of its mantissa. */

static int64_t dense_bytes(lm_tensor t) {
    return t.rows * t.cols * lm_dtype_bytes(t.dtype);
}

static int64_t device_bytes(lm_tensor t) {
    return t.rows * t.stride * lm_dtype_bytes(t.dtype);
}

void *lm_bench_allocate(lm_device *device, int64_t bytes) {
    void *memory = device->allocate(device, bytes);
    if (!memory && !device->failure) device->failure = "out of memory; stop other programs on this device";
    return memory;
}

static lm_tensor framed(lm_bench *bench, lm_dtype dtype, int64_t rows, int64_t cols, const void *values) {
    lm_device *device = bench->device;
    assert(bench->count < LM_MAX_CASE_TENSORS);
    lm_tensor frame = {NULL, dtype, rows + 2, lm_aligned(cols + 1), lm_aligned(cols + 1)};
    if (rows >= FEWEST_FAR_ROWS) frame.stride += lm_aligned(lm_ceil_div(bench->reach, rows - 1));
    frame.data = lm_bench_allocate(device, device_bytes(frame));
    void *filler = memset(lm_alloc(dense_bytes(frame), 1), FRAME_BYTE, (size_t)dense_bytes(frame));
    device->upload(device, frame, filler);
    free(filler);
    lm_tensor tensor = lm_cols(lm_rows(frame, 1, rows), 0, cols);
    if (values) device->upload(device, tensor, values);
    bench->frames[bench->count] = frame;
    return bench->tensors[bench->count++] = tensor;
}

lm_tensor lm_bench_input(lm_bench *bench, lm_dtype dtype, int64_t rows, int64_t cols, double spread) {
    void *values = lm_alloc(rows * cols, lm_dtype_bytes(dtype));
    bool is_tf32 = bench->variant.tf32_inputs && dtype == LM_F32;
    for (int64_t i = 0; i < rows * cols; i++) {
        double value = spread * ((double)(lm_random_bits(bench->count, i) >> 11) * 0x1p-52 - 1);
        lm_host_set(values, dtype, i, is_tf32 ? lm_f32_from_bits(lm_f32_bits((float)value) & TF32_MASK) : value);
    }
    lm_tensor tensor = framed(bench, dtype, rows, cols, values);
    free(values);
    return tensor;
}

lm_tensor lm_bench_output(lm_bench *bench, lm_dtype dtype, int64_t rows, int64_t cols) {
    return framed(bench, dtype, rows, cols, NULL);
}

lm_tensor lm_bench_scratch(lm_bench *bench, int64_t rows, int64_t cols) {
    lm_tensor tensor = framed(bench, LM_F32, rows, cols, NULL);
    bench->unspecified[bench->count - 1] = true;
    return tensor;
}

lm_tensor lm_bench_indices(lm_bench *bench, const int32_t *values, int64_t count, int64_t bound) {
    int32_t *drawn = lm_alloc(count, sizeof *drawn);
    for (int64_t i = 0; i < count && !values; i++)
        drawn[i] = (int32_t)(lm_random_bits(bench->count, i) % bound);
    lm_tensor tensor = framed(bench, LM_I32, 1, count, values ? values : drawn);
    free(drawn);
    return tensor;
}

lm_tensor lm_bench_total(lm_bench *bench, double value) {
    return framed(bench, LM_F64, 1, 1, &value);
}

/* This downloads the frame, and releases it on the device. */
static lm_tensor take_frame(const lm_bench *bench, int index) {
    lm_tensor frame = bench->frames[index], host = frame;
    host.stride = host.cols;
    host.data = lm_alloc(dense_bytes(frame), 1);
    bench->device->download(bench->device, host.data, frame);
    bench->device->release(bench->device, frame.data, device_bytes(frame));
    return host;
}

static bool frame_is_untouched(lm_tensor frame, lm_tensor inside) {
    static const uint64_t untouched = UINT64_MAX;
    for (int64_t r = 0; r < frame.rows; r++)
        for (int64_t c = r == 0 || r > inside.rows ? 0 : inside.cols; c < frame.cols; c++)
            if (memcmp(lm_element(frame, r, c), &untouched, (size_t)lm_dtype_bytes(frame.dtype)) != 0) return false;
    return true;
}

/* This returns an upper bound on the gap between 16-bit values of this magnitude. */
static double ulp(lm_dtype dtype, double magnitude) {
    return dtype == LM_BF16 ? magnitude * 0x1p-7 : dtype == LM_F16 ? fmax(magnitude * 0x1p-10, 0x1p-24) : 0;
}

static double value_at(lm_tensor frame, int64_t row, int64_t col) {
    return lm_host_get(frame.data, frame.dtype, (row + 1) * frame.stride + col);
}

static double tensor_error(const lm_case *c, lm_tensor got, lm_tensor wanted, lm_tensor inside) {
    double worst = 0, largest = 1e-30;
    for (int64_t row = 0; row < inside.rows; row++)
        for (int64_t col = 0; col < inside.cols; col++)
            largest = fmax(largest, fabs(value_at(wanted, row, col)));
    double allowed = c->tolerance * largest + c->inner_roundings * ulp(got.dtype, largest) / 2;
    int64_t rounded_apart = 0;
    for (int64_t row = 0; row < inside.rows; row++)
        for (int64_t col = 0; col < inside.cols; col++) {
            double value = value_at(wanted, row, col), difference = fabs(value_at(got, row, col) - value);
            double error = difference / (allowed + ulp(got.dtype, fabs(value)));
            if (isnan(error)) return NAN;
            worst = fmax(worst, error);
            rounded_apart += difference > allowed;
        }
    /* Only values near a tie round differently on two devices. Truncation would change every second value. */
    return fmax(worst, (double)rounded_apart / (3 + (double)(inside.rows * inside.cols) / 8));
}

lm_bench lm_case_result(const lm_case *c, lm_dtype dtype, lm_device *device) {
    lm_bench bench = {.device = device, .dtype = dtype, .reach = c->reach, .variant = c->variant};
    c->run(&bench, c->sizes);
    for (int i = 0; i < bench.count; i++)
        bench.frames[i] = take_frame(&bench, i);
    return bench;
}

void lm_case_result_free(lm_bench *result) {
    for (int i = 0; i < result->count; i++)
        free(result->frames[i].data);
}

double lm_case_result_error(const lm_case *c, const lm_bench *got, const lm_bench *wanted) {
    double worst = got->count > 0 ? 0 : NAN;
    for (int i = 0; i < got->count; i++) {
        double error = got->unspecified[i] ? 0 : tensor_error(c, got->frames[i], wanted->frames[i], got->tensors[i]);
        if (!frame_is_untouched(got->frames[i], got->tensors[i])) error = NAN;
        if (isnan(error) || error > worst) worst = error;
    }
    return got->device->failure ? NAN : worst;
}

lm_path lm_case_error_text(double error) {
    return isnan(error) ? lm_path_of("a result is NaN, or memory around a tensor was changed")
                        : lm_path_of("differs from the CPU by %.3g times the tolerance", error);
}

double lm_case_error(const lm_case *c, lm_dtype dtype, lm_device *device, lm_device *expected) {
    lm_case near = *c;
    near.reach = 0;
    lm_bench got = lm_case_result(c, dtype, device), wanted = lm_case_result(&near, dtype, expected);
    double error = lm_case_result_error(c, &got, &wanted);
    lm_case_result_free(&got);
    lm_case_result_free(&wanted);
    return error;
}
