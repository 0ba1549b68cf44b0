/* lm-train and lm-eval start with this check, so that a device that computes wrongly never does so silently. Every rank
 * compares the kernels that the run will use with the reference loops, and the ranks then check one all-reduce. */
#pragma once

#include "common/base/error.h"
#include "common/model/config/config.h"
#include "kernels/device.h"

/* A run may use these kernels beside those of the model's forward pass, which is always checked. */
typedef struct {
    bool training;   /* The model's backward pass runs, and sums give the loss and the gradient norm. */
    bool generation; /* Attention decodes one position over a KV cache. */
    bool dropout, attention_dropout;
    bool formulas;       /* In training, these include the reductions and stochastic rounding. */
    bool batched_matmul; /* This includes matmuls in fp32, whatever the compute type. */
    bool adam, adam_8bit;
    bool gather_scatter;
    bool svd, qr, eigh;
} lm_kernel_groups;

/* These settings decide which kernels a run launches. */
typedef struct {
    const lm_model_config *config;
    lm_dtype dtype;
    lm_dtype weight_dtype; /* Unless this is fp32, the run computes in fp32 from weights of this type. */
    bool tf32;
    int64_t max_seqlen;
    lm_kernel_groups groups;
} lm_kernel_usage;

/* The call is collective, with the same status on all ranks. A mismatch is LM_FAILED, and its message names the
 * operation, the rank and the host. The check frees all that it allocates and leaves device->peak_bytes as it was, so
 * it must come before the run's memory plan is committed. */
LM_CHECKED lm_status lm_startup_check(lm_device *device, const lm_kernel_usage *usage, lm_error *err);
