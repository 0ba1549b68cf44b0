/* These functions choose and open the device that lm-train and lm-eval run on, and report its failure. */
#pragma once

#include "common/base/files.h"
#include "common/base/option.h"
#include "common/runtime/agreement.h"
#include "kernels/device.h"

typedef struct {
    enum { LM_DEVICE_AUTO, LM_DEVICE_CPU, LM_DEVICE_CUDA } device;
    int dtype; /* This is LM_F32, LM_BF16 or LM_F16, or -1 for the device's default. */
    bool tf32;
    int64_t threads, device_memory;

    /* The remaining members are not command-line options. */
    int gpu_index;        /* A single rank takes this one of the visible GPUs. */
    int shard_group_size; /* The device opens its process groups with this size, unless it is 0. */
    bool connect_alone;   /* Even a single rank starts NCCL. */
    lm_error why_cpu;     /* This is set if `auto` finds no GPU. */
} lm_device_options;

extern const lm_option lm_device_option_table[];

/* This call is collective, and gives all ranks the same status and the same kind of device. It also resolves
 * options->dtype. */
LM_CHECKED lm_status lm_device_open(lm_device *device, const lm_comm *comm, lm_device_options *options, lm_error *err);

#define LM_UNKNOWN_MEMORY ((int64_t)1 << 62)

/* This describes the device that each of `planned_ranks` ranks would have, for --plan. Only its sizes may be used.
 * `auto` means a GPU if the options give the device's memory or this machine has NVIDIA's driver. A node's CPU ranks
 * share this machine's memory, unless the options say how much each has. */
LM_CHECKED lm_status lm_device_describe(lm_device *device, const lm_comm *comm, int planned_ranks, int ranks_per_node,
                                        lm_device_options *options, lm_error *err);

static inline bool lm_device_is_gpu(const lm_device *device) {
    return device->peak_bytes > 0;
}

/* This returns the device memory that a rank takes beside its tensors. It must be called before any is allocated. */
int64_t lm_device_process_bytes(const lm_device *device, lm_dtype dtype);

void lm_device_log_choice(const lm_device_options *options);

/* This reports the device's first failure. Other ranks may be waiting for this one inside a collective on their
 * devices, where no message reaches them, so with more than one rank this prints the failure and ends the job. */
LM_CHECKED lm_status lm_device_status(const lm_device *device, lm_error *err);
/* This waits for the device, and then calls lm_device_status. */
LM_CHECKED lm_status lm_device_check(lm_device *device, lm_error *err);
void lm_device_close(lm_device *device);
