/* These functions implement the device table's single-tensor operations as multi-tensor lists of one job. */
#pragma once

#include "kernels/device.h"

static inline void lm_single_fill(lm_device *device, lm_tensor x, double value) {
    device->multi_fill(device, &(lm_fill_job){x, LM_FILL_CONSTANT, .offset = value}, 1);
}

static inline void lm_single_fill_normal(lm_device *device, lm_tensor x, uint64_t key, float std) {
    device->multi_fill(device, &(lm_fill_job){x, LM_FILL_NORMAL, .scale = std, .key = key}, 1);
}

static inline void lm_single_fill_uniform(lm_device *device, lm_tensor x, uint64_t key, float low, float high) {
    device->multi_fill(device, &(lm_fill_job){x, LM_FILL_UNIFORM, low, (double)high - low, key}, 1);
}

static inline void lm_single_summarize(lm_device *device, lm_tensor out, lm_tensor x, lm_summary summary) {
    device->multi_summarize(device, &(lm_summary_job){out, x, summary}, 1);
}

static inline void lm_install_single_jobs(lm_device *device) {
    device->fill = lm_single_fill;
    device->fill_normal = lm_single_fill_normal;
    device->fill_uniform = lm_single_fill_uniform;
    device->summarize = lm_single_summarize;
}

/* These are multi_dropout and batched_matmul for a device on which a call costs next to nothing. */
static inline void lm_dropout_one_by_one(lm_device *device, const lm_dropout_job *jobs, int64_t count) {
    for (const lm_dropout_job *job = jobs; job < jobs + count; job++)
        device->dropout(device, job->y, job->x, &job->dropout, job->add);
}

static inline void lm_matmul_one_by_one(lm_device *device, const lm_matmul_job *jobs, int64_t count) {
    for (const lm_matmul_job *job = jobs; job < jobs + count; job++)
        device->matmul(device, job->c, job->a, job->b, job->product);
}
