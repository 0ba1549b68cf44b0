/* lm-train and lm-eval start with this check, so that a device that computes wrongly never does so silently. Every rank
 * compares the kernels that the run will use with the reference loops, and the ranks then check one all-reduce. */
#pragma once

#include "common/base/error.h"
#include "common/model/config/config.h"
#include "kernels/device.h"

/* A run may use these kernels beside formulas and those of the model's forward pass, which are always checked. */
typedef struct {
    bool training;   /* The backward pass runs, with the sums of the loss and the gradient norm, and the optimizer. */
    bool generation; /* Attention decodes one position over a KV cache. */
    bool dropout, attention_dropout, z_loss;
    bool factors; /* Low-rank layers or an optimizer use batched matmuls, also in fp32, gather and scatter-add. */
    bool adam_8bit;
    bool linalg; /* The optimizer uses the SVD, QR or eigh. */
} lm_kernel_groups;

/* These settings decide which kernels a run launches. */
typedef struct {
    const lm_model_config *config;
    lm_dtype dtype;
    lm_dtype weight_dtype; /* Unless this is fp32, the run computes in fp32 from weights of this type. */
    bool tf32;
    bool reduces_bf16; /* The ranks sum their gradients in bf16. */
    int64_t max_seqlen;
    lm_kernel_groups groups;
} lm_kernel_usage;

/* The call is collective, with the same status on all ranks. A mismatch is LM_FAILED, and its message names the
 * operation, the rank and the host. The check frees all that it allocates and leaves device->peak_bytes as it was, so
 * it must come before the run's memory plan is committed. */
LM_CHECKED lm_status lm_startup_check(lm_device *device, const lm_kernel_usage *usage, lm_error *err);
