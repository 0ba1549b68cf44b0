#include "train/run/memory_meter.h"

#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/runtime/runtime.h"

/* A save's thread holds less than this at a time: one open file of HDF5's, or the buffer of a checksum. */
enum { WRITER_BYTES = 4 << 20 };

static void read_count(int64_t *bytes, const char *line, const char *name) {
    if (strncmp(line, name, strlen(name)) == 0) *bytes = 1024 * strtoll(line + strlen(name), NULL, 10);
}

/* Without /proc, only the peak is known. */
static lm_resident read_resident(void) {
    lm_resident resident = {0};
    FILE *status = fopen("/proc/self/status", "re");
    for (char line[256]; status && fgets(line, sizeof line, status);) {
        read_count(&resident.now, line, "VmRSS:");
        read_count(&resident.of_files, line, "RssFile:");
        read_count(&resident.peak, line, "VmHWM:");
    }
    if (status) fclose(status);
    if (resident.peak == 0) resident.now = resident.peak = lm_peak_resident_bytes();
    return resident;
}

/* glibc keeps freed buffers resident until it is asked to give them back. */
static lm_resident read_resident_in_use(void) {
#ifdef __GLIBC__
    malloc_trim(0);
#endif
    return read_resident();
}

void lm_memory_meter_pause(lm_memory_meter *meter, const lm_device *device) {
    meter->device_peak_at_pause = device->peak_bytes;
    meter->at_pause = read_resident_in_use();
}

void lm_memory_meter_resume(lm_memory_meter *meter, lm_device *device) {
    lm_resident resident = read_resident_in_use();
    meter->left_behind += resident.now - meter->at_pause.now;
    meter->stale_peak = resident.peak;
    device->peak_bytes = meter->device_peak_at_pause;
}

void lm_memory_meter_resume_with_tensors(lm_memory_meter *meter) {
    lm_resident resident = read_resident_in_use();
    meter->left_behind += resident.of_files - meter->at_pause.of_files;
    meter->stale_peak = resident.peak;
}

/* The kernel's peak includes the pauses, so it counts only once a step has raised it. Resetting it would also hide the
 * saves from time(1) and from SLURM's accounting. */
static void update_peak(lm_memory_meter *meter, const lm_device *device) {
    if (lm_device_is_gpu(device)) {
        meter->peak = device->peak_bytes;
    } else {
        lm_resident resident = read_resident();
        int64_t highest = resident.peak > meter->stale_peak ? resident.peak : resident.now;
        if (meter->is_beside_save) highest -= WRITER_BYTES + resident.of_files - meter->at_pause.of_files;
        meter->peak = lm_max(meter->peak, highest - meter->left_behind);
    }
}

void lm_memory_meter_begin_background_save(lm_memory_meter *meter) {
    meter->at_pause = read_resident();
    meter->is_beside_save = true;
}

void lm_memory_meter_end_background_save(lm_memory_meter *meter, const lm_device *device) {
    update_peak(meter, device);
    lm_memory_meter_resume_with_tensors(meter);
    meter->is_beside_save = false;
    update_peak(meter, device);
}

int64_t lm_memory_meter_untouched(int64_t planned) {
    return lm_max(0, planned - read_resident().now);
}

int64_t lm_memory_meter_read(lm_memory_meter *meter, const lm_device *device) {
    update_peak(meter, device);
    int64_t peak = meter->peak;
    lm_comm_all_reduce(device->comm, &peak, 1, LM_I64, LM_REDUCE_MAX);
    return peak;
}
