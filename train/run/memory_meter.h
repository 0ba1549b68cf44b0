/* The meter gives max_memory, the peak of the training steps. A save, a sample and the loading of a checkpoint have
 * buffers of their own, and bring in library code that stays resident. The meter is paused around them, so that the
 * figure is the same whether or not a run has saved or resumed. */
#pragma once

#include "kernels/device.h"

/* These are the kernel's counts for this process, in bytes. */
typedef struct {
    int64_t now, of_files, peak;
} lm_resident;

/* A zeroed meter is ready. */
typedef struct {
    int64_t peak;
    int64_t left_behind; /* The pauses have added this much to the resident memory. */
    int64_t stale_peak;  /* This is the kernel's peak at the end of the last pause. */
    lm_resident at_pause;
    int64_t device_peak_at_pause;
    bool is_beside_save;
} lm_memory_meter;

void lm_memory_meter_pause(lm_memory_meter *meter, const lm_device *device);
/* Nothing that became resident in the pause counts afterwards. */
void lm_memory_meter_resume(lm_memory_meter *meter, lm_device *device);
/* This ends a pause in which tensors were allocated or first written. They count, and only the library code does not.
 */
void lm_memory_meter_resume_with_tensors(lm_memory_meter *meter);

/* A save in flight shares the process with the steps. Between these two calls the meter leaves out the library code
 * that comes in, and the most that the save's thread can hold, so it may read a few MiB too low. */
void lm_memory_meter_begin_background_save(lm_memory_meter *meter);
void lm_memory_meter_end_background_save(lm_memory_meter *meter, const lm_device *device);

/* This returns how many of `planned` bytes the process has not yet touched. */
int64_t lm_memory_meter_untouched(int64_t planned);

/* This collective call returns the peak so far of the rank that has used most. */
int64_t lm_memory_meter_read(lm_memory_meter *meter, const lm_device *device);
