/* This file loads the CUDA back end, and gives each rank a GPU of its own. */
#pragma once

#include "common/base/error.h"
#include "kernels/cuda/module.h"

/* A failure leaves *module NULL. *absent is then true if the machine has no GPU or the build has no CUDA back end, and
 * false if there is a GPU that should have worked. */
LM_CHECKED lm_status lm_gpu_find(const lm_cuda_module **module, bool *absent, lm_error *err);

/* This call is collective. A single rank starts NCCL only if `connect_alone` is set. The caller must then check
 * device->failure, since a failure in NCCL's start-up cannot be agreed on. */
LM_CHECKED lm_status lm_gpu_open(lm_device *device, const lm_cuda_module *module, const lm_comm *comm,
                                 lm_cuda_options options, bool connect_alone, lm_error *err);

/* This says whether lm_gpu_find would get as far as loading the module. */
bool lm_gpu_may_be_present(void);
/* This fills in only the sizes of a GPU, for planning without one. Its workspace sizes are upper estimates of what
 * cuSOLVER would ask for. */
void lm_gpu_describe(lm_device *device);
/* This estimates the bytes of GPU memory that CUDA itself takes, with NCCL if there are several ranks. */
int64_t lm_gpu_allowance(int ranks, bool has_groups);
