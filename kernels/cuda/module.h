/* The CUDA back end is a shared object that the programs load on demand, and this is all that it exports. It links
 * NVIDIA's libraries and nothing else: the loader carries what the ranks must exchange. */
#pragma once

#include "kernels/device.h"

typedef struct {
    char bytes[128];
} lm_cuda_group_id;

typedef struct {
    int64_t words[2];
} lm_cuda_card_id;

typedef struct {
    lm_dtype dtype;
    bool tf32;
    int card; /* among the visible ones, for a rank that runs alone */
} lm_cuda_options;

/* Each call gives NULL, or one line with the cause and the remedy. */
typedef struct {
    int64_t device_bytes; /* sizeof(lm_device), which tells a module from another build */

    /* Whether CUDA starts. `absent` tells no GPU from one that cannot be used. The loader adds the last remedy, the
     * CPU. */
    const char *(*probe)(bool *absent);
    /* Takes this rank's GPU; `card` is equal for two ranks only if they took the same. Call device->close either way.
     */
    const char *(*open)(lm_device *device, lm_cuda_card_id *card, const lm_comm *comm, lm_cuda_options options);

    /* One rank makes the id, and then all join with it. Until then, collectives do nothing. */
    const char *(*make_group)(lm_device *device, lm_cuda_group_id *id);
    const char *(*join_group)(lm_device *device, const lm_cuda_group_id *id);
} lm_cuda_module;

#define LM_CUDA_MODULE_SYMBOL "lm_cuda_exports"
#define LM_CUDA_NO_DRIVER "this machine has no NVIDIA driver; run on a GPU node"
#define LM_CUDA_NONE_VISIBLE "no GPU is visible; ask for one (--gres=gpu:1 under SLURM), check CUDA_VISIBLE_DEVICES"
