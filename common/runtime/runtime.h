/* The device that lm-train and lm-eval run on: its choice, its opening and its failure. */
#pragma once

#include "common/base/files.h"
#include "common/base/option.h"
#include "common/runtime/agreement.h"
#include "kernels/device.h"

typedef struct {
    enum { LM_DEVICE_AUTO, LM_DEVICE_CPU, LM_DEVICE_CUDA } device;
    int dtype; /* LM_F32, LM_BF16 or LM_F16; -1 for the device's own */
    bool tf32;
    int64_t threads, device_memory;

    /* Not options. */
    int card;           /* which of the visible GPUs a single rank takes */
    bool connect_alone; /* a single rank starts the collectives' library too */
    lm_error why_cpu;   /* set where `auto` finds no GPU */
} lm_device_options;

extern const lm_option lm_device_option_table[];

/* Collective, with the same status and the same kind of device on all ranks. Also resolves options->dtype. */
LM_CHECKED lm_status lm_device_open(lm_device *device, const lm_comm *comm, lm_device_options *options, lm_error *err);

#define LM_UNKNOWN_MEMORY ((int64_t)1 << 62)

/* A device to plan for, as each of `planned_ranks` would have it. It has only its sizes. `auto` means a GPU if the
 * options give the device's memory or this machine has NVIDIA's driver. CPU ranks share this machine, unless the
 * options say what they have. */
LM_CHECKED lm_status lm_device_outline(lm_device *device, const lm_comm *comm, int planned_ranks,
                                       lm_device_options *options, lm_error *err);

static inline bool lm_device_is_gpu(const lm_device *device) {
    return device->peak_bytes > 0;
}

/* What a rank takes of the device's memory beside its tensors, before any of those is allocated. */
int64_t lm_device_process_bytes(const lm_device *device, lm_dtype dtype);

void lm_device_log_choice(const lm_device_options *options);

/* Reports the device's first failure. Other ranks may be waiting for this one inside their devices, where no message
 * reaches them, so with more than one rank this prints the failure and ends the job. */
LM_CHECKED lm_status lm_device_status(const lm_device *device, lm_error *err);
/* The same after waiting for the device. */
LM_CHECKED lm_status lm_device_check(lm_device *device, lm_error *err);
void lm_device_close(lm_device *device);
