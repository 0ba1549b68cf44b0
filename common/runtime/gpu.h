/* Loads the CUDA back end, and gives each rank a GPU of its own. */
#pragma once

#include "common/base/error.h"
#include "kernels/cuda/module.h"

/* A failure leaves *module NULL. *absent then tells a machine with no GPU, or a build with no back end, from a GPU that
 * should have worked. */
LM_CHECKED lm_status lm_gpu_find(const lm_cuda_module **module, bool *absent, lm_error *err);

/* Collective. A single rank starts NCCL only if `connect_alone`. */
LM_CHECKED lm_status lm_gpu_open(lm_device *device, const lm_cuda_module *module, const lm_comm *comm,
                                 lm_cuda_options options, bool connect_alone, lm_error *err);

/* Whether lm_gpu_find would get as far as loading the module. */
bool lm_gpu_may_be_present(void);
/* The sizes of a GPU that is not there, with an upper estimate of what cuSOLVER would ask for. */
void lm_gpu_outline(lm_device *device);
/* What CUDA, and among ranks NCCL, are taken to use of a card. */
int64_t lm_gpu_allowance(int ranks);
