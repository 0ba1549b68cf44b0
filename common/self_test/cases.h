/* All devices share one list of test cases for their operations. Every device runs it in every compute type, and must
 * agree with the reference loops: in the tests, and on the user's machine in `lm-train --self_test`. The start-up check
 * runs some of the cases. */
#pragma once

#include "common/base/paths.h"
#include "kernels/device.h"

enum { LM_MAX_CASE_TENSORS = 20 };

/* The start-up check varies a case in these ways, to follow a run. A zeroed variant is the case as it is listed. */
typedef struct {
    bool forward_only;     /* A case of the model leaves out its backward pass. */
    bool tf32_inputs;      /* Seeded fp32 inputs have 11 significant bits, which TF32 holds exactly. */
    lm_dtype weight_dtype; /* Unless this is fp32, weights have this type and not the compute type. */
} lm_case_variant;

/* A bench holds a case's tensors. Each lies in a frame of NaN, which shows both a write and a read outside it. */
typedef struct {
    lm_device *device;
    lm_dtype dtype; /* This is the compute type. */
    int64_t reach;
    lm_case_variant variant;
    int count;
    lm_tensor frames[LM_MAX_CASE_TENSORS], tensors[LM_MAX_CASE_TENSORS];
    bool unspecified[LM_MAX_CASE_TENSORS];
} lm_bench;

/* An element may be off by `tolerance` times its tensor's largest magnitude. In a 16-bit tensor it may also be off by
 * `inner_roundings` half-units in the last place of that magnitude, and one element in eight by one unit in its own. */
typedef struct {
    const char *name;
    void (*run)(lm_bench *bench, const int64_t *sizes);
    int64_t sizes[6];
    double tolerance, inner_roundings;
    bool fp32_only; /* The operation has no other type. */
    int64_t reach;  /* If set, the tested device's matrices span this many elements from first to last row. */
    lm_case_variant variant;
} lm_case;

/* These are the list's parts, and each ends with a NULL name. */
extern const lm_case lm_tensor_cases[], lm_multi_tensor_cases[], lm_linalg_cases[], lm_model_cases[];

/* The result is NULL past the last case. */
const lm_case *lm_case_at(int index);
/* The result is NULL if no case has exactly this name. */
const lm_case *lm_case_named(const char *name);

/* Out of memory is a failure of the device, after which its operations do nothing. */
void *lm_bench_allocate(lm_device *device, int64_t bytes);

/* An input has seeded values, uniform in [-spread, spread]. */
lm_tensor lm_bench_input(lm_bench *bench, lm_dtype dtype, int64_t rows, int64_t cols, double spread);
/* An output starts as NaN throughout. */
lm_tensor lm_bench_output(lm_bench *bench, lm_dtype dtype, int64_t rows, int64_t cols);
/* A scratch tensor is fp32, and only its frame is compared. */
lm_tensor lm_bench_scratch(lm_bench *bench, int64_t rows, int64_t cols);
/* The indices[1, count] are copied from `values`, or if that is NULL are seeded and below `bound`. */
lm_tensor lm_bench_indices(lm_bench *bench, const int32_t *values, int64_t count, int64_t bound);
/* A total is an fp64 tensor [1, 1]. */
lm_tensor lm_bench_total(lm_bench *bench, double value);

/* These make an input and an output in the compute type. */
static inline lm_tensor input(lm_bench *b, int64_t rows, int64_t cols, double spread) {
    return lm_bench_input(b, b->dtype, rows, cols, spread);
}

static inline lm_tensor output(lm_bench *b, int64_t rows, int64_t cols) {
    return lm_bench_output(b, b->dtype, rows, cols);
}

/* This runs the case. The result's frames are on the host, until lm_case_result_free. */
lm_bench lm_case_result(const lm_case *c, lm_dtype dtype, lm_device *device);
void lm_case_result_free(lm_bench *result);

/* This returns the largest ratio of an error to its tolerance, or NaN if a value is NaN or a frame was touched. A ratio
 * of at most 1 passes, and 0 means equal values. */
double lm_case_result_error(const lm_case *c, const lm_bench *got, const lm_bench *wanted);
/* This says in a few words what an error that does not pass means. */
lm_path lm_case_error_text(double error);
/* This runs the case on both devices, and returns lm_case_result_error. */
double lm_case_error(const lm_case *c, lm_dtype dtype, lm_device *device, lm_device *expected);
