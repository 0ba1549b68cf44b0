/* This stands in for the CUDA runtime's devices, versions and errors.
 *
 * A process may use one device. CUDA_VISIBLE_DEVICES is what the process started with, as under an MPI that starts
 * the driver. */
#include <cstdio>
#include <cstring>

#include "tests/emulator/machine/context.h"
#include "tests/emulator/machine/settings.h"
#include "tests/emulator/machine/streams.h"

using namespace emulator;

static cudaError_t device_status(int device) {
    if (cudaError_t error = driver_status()) return error;
    return device >= 0 && device < (int)visible_devices().size() ? cudaSuccess : cudaErrorInvalidDevice;
}

cudaError_t cudaDriverGetVersion(int *driverVersion) {
    *driverVersion = chosen().driver;
    return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int *runtimeVersion) {
    *runtimeVersion = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) {
    cudaError_t error = driver_status();
    if (!error) *count = (int)visible_devices().size();
    return remember(error);
}

cudaError_t cudaSetDevice(int device) {
    cudaError_t error = device_status(device);
    if (!error) current_device() = device;
    return remember(error);
}

cudaError_t cudaGetDevice(int *device) {
    cudaError_t error = driver_status();
    if (!error) *device = current_device();
    return remember(error);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *prop, int device) {
    if (cudaError_t error = device_status(device)) return remember(error);
    int card = visible_devices()[device];
    *prop = {};
    snprintf(prop->name, sizeof prop->name, "emulator on the CPU, not a GPU");
    memset(prop->uuid.bytes, 0xe0, sizeof prop->uuid.bytes);
    prop->uuid.bytes[sizeof prop->uuid.bytes - 1] = (char)card;
    prop->pciBusID = 1 + card;
    prop->major = chosen().major;
    prop->minor = chosen().minor;
    prop->multiProcessorCount = chosen().multiprocessors;
    prop->totalGlobalMem = chosen().memory_bytes;
    prop->sharedMemPerBlock = 48 << 10;
    prop->sharedMemPerBlockOptin = chosen().shared_bytes_limit;
    prop->warpSize = 32;
    prop->maxThreadsPerBlock = 1024;
    prop->unifiedAddressing = 1;
    return cudaSuccess;
}

cudaError_t cudaPeekAtLastError() {
    auto held = enter();
    return sticky_error() ? sticky_error() : last_error();
}

cudaError_t cudaGetLastError() {
    cudaError_t error = cudaPeekAtLastError();
    last_error() = cudaSuccess;
    return error;
}

static const struct {
    cudaError_t error;
    const char *name, *text;
} errors[] = {
    {cudaSuccess, "cudaSuccess", "no error"},
    {cudaErrorInvalidValue, "cudaErrorInvalidValue", "invalid argument"},
    {cudaErrorMemoryAllocation, "cudaErrorMemoryAllocation", "out of memory"},
    {cudaErrorInvalidConfiguration, "cudaErrorInvalidConfiguration", "invalid configuration argument"},
    {cudaErrorInvalidPitchValue, "cudaErrorInvalidPitchValue", "invalid pitch argument"},
    {cudaErrorInvalidMemcpyDirection, "cudaErrorInvalidMemcpyDirection", "invalid copy direction for memcpy"},
    {cudaErrorInsufficientDriver, "cudaErrorInsufficientDriver",
     "CUDA driver version is insufficient for CUDA runtime version"},
    {cudaErrorInvalidDeviceFunction, "cudaErrorInvalidDeviceFunction", "invalid device function"},
    {cudaErrorNoDevice, "cudaErrorNoDevice", "no CUDA-capable device is detected"},
    {cudaErrorInvalidDevice, "cudaErrorInvalidDevice", "invalid device ordinal"},
    {cudaErrorNoKernelImageForDevice, "cudaErrorNoKernelImageForDevice",
     "no kernel image is available for execution on the device"},
    {cudaErrorInvalidResourceHandle, "cudaErrorInvalidResourceHandle", "invalid resource handle"},
    {cudaErrorNotReady, "cudaErrorNotReady", "device not ready"},
    {cudaErrorIllegalAddress, "cudaErrorIllegalAddress", "an illegal memory access was encountered"},
    {cudaErrorSystemNotReady, "cudaErrorSystemNotReady", "system not yet initialized"},
};

const char *cudaGetErrorName(cudaError_t error) {
    for (const auto &known : errors)
        if (known.error == error) return known.name;
    return "unrecognized error code";
}

const char *cudaGetErrorString(cudaError_t error) {
    for (const auto &known : errors)
        if (known.error == error) return known.text;
    return "unrecognized error code";
}
