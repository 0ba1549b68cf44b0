/* The method's log collects the numbers that it gives to the lm_log_ functions of method.h in one step. Tensors are
 * measured on the device by the recorder's probes, and all results reach the host together after the step. */
#pragma once

#include "common/base/json.h"
#include "train/step/method.h"

typedef struct lm_log_entry lm_log_entry;

/* A zeroed log is empty. A planned one must not move. */
struct lm_method_log {
    const lm_shards *shards;
    lm_tensor measured; /* [1, 2 * LM_MAX_LOGGED * parameters], fp32: two results for each entry */
    lm_log_entry *entries;
    int64_t count, capacity;
    double gradient_scale; /* The method sees this multiple of what backward has computed. */
    bool has_overflowed;
};

void lm_method_log_plan(lm_method_log *log, const lm_shards *shards, lm_plan *plan);
void lm_method_log_free(lm_method_log *log);

/* This collective call empties the log. `gradient_squares` has the sum of squares of each parameter's whole gradient,
 * as backward has computed it. Rank 0 gets an array with an object for each parameter, which maps a name to its number,
 * or to null if that is not finite. The caller releases it. Other ranks get NULL. */
json_t *lm_method_log_take(lm_method_log *log, const double *gradient_squares);

/* This returns a measured number with the seven digits that fp32 has, or null if it is not finite. */
json_t *lm_measured_json(double value);
