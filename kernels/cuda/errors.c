/* The device keeps its first failure, with a remedy. Every later operation sees it and does nothing. */
#include "kernels/cuda/internal.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

void lm_cuda_fail(lm_device *device, const char *format, ...) {
    if (device->failure) return;
    lm_cuda *cuda = lm_cuda_of(device);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cuda->failure, sizeof cuda->failure, format, arguments);
    va_end(arguments);
    device->failure = cuda->failure;
}

static const char *remedy_for(cudaError_t result) {
    switch (result) {
    case cudaErrorMemoryAllocation: return "stop other programs on this GPU, or lower --batch_size";
    case cudaErrorDevicesUnavailable: return "another process has this GPU to itself: choose a free one";
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorUnsupportedPtxVersion: return "update the driver, or build with CMAKE_CUDA_ARCHITECTURES=native";
    default: return "check this GPU with lm-train --self_test";
    }
}

bool lm_cuda_check(lm_device *device, cudaError_t result, const char *what) {
    if (result != cudaSuccess) lm_cuda_fail(device, "%s: %s; %s", what, cudaGetErrorString(result), remedy_for(result));
    return !device->failure;
}

void *lm_cuda_new_state(lm_device *device, size_t bytes) {
    void *state = device->failure ? NULL : calloc(1, bytes);
    if (!state) lm_cuda_fail(device, "out of host memory while opening the GPU; ask for more");
    return state;
}
