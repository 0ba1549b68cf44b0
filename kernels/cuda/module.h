/* The CUDA back end is a shared object that the programs load on demand, and this is all that it exports. It links
 * NVIDIA's libraries and no MPI, so the loader broadcasts NCCL's id for it. */
#pragma once

#include "kernels/device.h"

typedef struct {
    char bytes[128];
} lm_cuda_nccl_id;

typedef struct {
    int64_t words[2];
} lm_cuda_uuid;

typedef struct {
    lm_dtype dtype;
    bool tf32;
    int gpu_index; /* A rank that runs alone takes this one of the visible GPUs. */
} lm_cuda_options;

/* Each function returns NULL on success, or else one line with the cause and the remedy. */
typedef struct {
    int64_t device_bytes; /* This is sizeof(lm_device), which shows a module from another build. */

    /* `probe` tests whether CUDA starts. *absent is true if there is no GPU, and false if one cannot be used. The
     * loader adds the last remedy, which is the CPU. */
    const char *(*probe)(bool *absent);
    /* `open` takes this rank's GPU. Two ranks get the same `uuid` only if they took the same GPU. device->close must be
     * called even after a failure. */
    const char *(*open)(lm_device *device, lm_cuda_uuid *uuid, const lm_comm *comm, lm_cuda_options options);

    /* One rank gets the id, and then all ranks initialise NCCL with it. Until then, collectives do nothing. */
    const char *(*get_nccl_id)(lm_device *device, lm_cuda_nccl_id *id);
    const char *(*init_nccl)(lm_device *device, const lm_cuda_nccl_id *id);
} lm_cuda_module;

#define LM_CUDA_MODULE_SYMBOL "lm_cuda_exports"
#define LM_CUDA_NO_DRIVER "this machine has no NVIDIA driver; run on a GPU node"
#define LM_CUDA_NONE_VISIBLE "no GPU is visible; ask for one (--gres=gpu:1 under SLURM), check CUDA_VISIBLE_DEVICES"
