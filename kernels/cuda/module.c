/* This file is the module's entry point: it probes for a GPU, and opens and closes the device. */
#include "kernels/cuda/internal.h"

#include <stdio.h>
#include <stdlib.h>

/* conda's and pip's toolkits have NVTX in a package of its own, and a build without it only lacks the ranges. */
#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#else
#define nvtxRangePushA(name) ((void)(name))
#define nvtxRangePop() ((void)0)
#endif

#include "kernels/cuda/peak_flops.h"
#include "kernels/single_jobs.h"

enum { OLDEST_MAJOR = 8 }; /* The kernels need bf16 tensor cores and cp.async. */

static void measure_free_memory(lm_device *device) {
    size_t free_bytes = 0, total_bytes = 0;
    if (lm_cuda_check(device, cudaMemGetInfo(&free_bytes, &total_bytes), "reading the free memory"))
        device->memory_bytes = lm_max(0, (int64_t)free_bytes - LM_CUDA_LIBRARY_MARGIN);
}

static void open_groups(lm_device *device, int shard_group_size) {
    device->shard_group_size = shard_group_size;
    if (!lm_cuda_of(device)->nccl) return;
    lm_cuda_split_nccl(device);
    measure_free_memory(device);
}

static const char *probe(bool *absent) {
    static char text[256];
    int count = 0, driver = 0;
    cudaError_t result = cudaGetDeviceCount(&count);
    if (result == cudaSuccess && count > 0) return NULL;
    cudaDriverGetVersion(&driver);
    *absent = result == cudaSuccess || result == cudaErrorNoDevice || result == cudaErrorStubLibrary || driver == 0;
    if (result == cudaSuccess || result == cudaErrorNoDevice) return LM_CUDA_NONE_VISIBLE;
    if (result == cudaErrorStubLibrary)
        return "libcuda is the toolkit's stub, not a driver; take the stubs folder off LD_LIBRARY_PATH";
    if (result == cudaErrorSystemNotReady)
        return "the GPUs are not ready, although nvidia-smi may list them; have nvidia-fabricmanager started";
    if (result == cudaErrorInsufficientDriver && driver == 0) return LM_CUDA_NO_DRIVER;
    if (result == cudaErrorInsufficientDriver)
        snprintf(text, sizeof text,
                 "the driver is too old: it runs CUDA %d.%d, and lmsuite was built with %d.%d; update it, build with "
                 "an older toolkit",
                 driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
    else
        snprintf(text, sizeof text, "CUDA cannot start: %s; check this machine with nvidia-smi",
                 cudaGetErrorString(result));
    return text;
}

static void close_device(lm_device *device) {
    lm_cuda *cuda = lm_cuda_of(device);
    if (cuda->stream && device->wait) device->wait(device);
    lm_cuda_close_collectives(device);
    lm_cuda_close_batched_matmul(device);
    lm_cuda_close_solver(device);
    lm_cuda_close_matmul(device);
    lm_cuda_close_memory(device);
    if (cuda->stream) cudaStreamDestroy(cuda->stream);
    free(cuda->host_jobs);
    free(cuda);
    memset(device, 0, sizeof *device);
}

/* A rank sees all of its node's GPUs, or just its own. */
static bool choose_gpu(lm_device *device, struct cudaDeviceProp *properties, int wanted) {
    int count = 0;
    if (!lm_cuda_check(device, cudaGetDeviceCount(&count), "counting GPUs")) return false;
    int index = device->comm->world_size == 1 ? wanted : device->comm->local_rank % count;
    if (index >= count)
        lm_cuda_fail(device, "--device cuda:%d: the last visible GPU is %d; check that and CUDA_VISIBLE_DEVICES", index,
                     count - 1);
    if (!lm_cuda_check(device, cudaGetDeviceProperties(properties, index), "reading the GPU's properties"))
        return false;
    if (properties->major < OLDEST_MAJOR)
        lm_cuda_fail(device, "%.100s has compute capability %d.%d, and %d.0 is the least; use an A100 or newer",
                     properties->name, properties->major, properties->minor, OLDEST_MAJOR);
    return !device->failure && lm_cuda_check(device, cudaSetDevice(index), "starting the GPU");
}

/* NVTX is a header alone. Its calls do nothing unless a profiler has put its library into the process. */
static void push_range(const char *name) {
    nvtxRangePushA(name);
}

static void pop_range(void) {
    nvtxRangePop();
}

static const char *open_device(lm_device *device, lm_cuda_uuid *id, const lm_comm *comm, lm_cuda_options options) {
    struct cudaDeviceProp properties;
    lm_cuda *cuda = calloc(1, sizeof *cuda);
    if (!cuda) return "out of memory while opening the GPU; free some";
    *device = (lm_device){
        .comm = comm, .state = cuda, .close = close_device, .push_range = push_range, .pop_range = pop_range};
    lm_cuda_set_sizes(device);
    if (!choose_gpu(device, &properties, options.gpu_index)) return device->failure;
    memcpy(id, &properties.uuid, sizeof *id);
    snprintf(device->description, sizeof device->description, "cuda (%.100s, %.0f GiB)", properties.name,
             (double)properties.totalGlobalMem / (1 << 30));
    device->peak_flops = lm_cuda_peak_flops(properties.name, properties.multiProcessorCount, options);
    cuda->options = options;
    cuda->multiprocessors = properties.multiProcessorCount;

    lm_cuda_check(device, cudaStreamCreateWithFlags(&cuda->stream, cudaStreamNonBlocking), "making a stream");
    cuda->host_jobs = lm_cuda_new_state(device, LM_CUDA_JOB_BYTES);
    lm_cuda_open_collectives(device);
    device->open_groups = open_groups;
    lm_cuda_open_memory(device);
    lm_cuda_open_matmul(device);
    lm_cuda_open_solver(device);
    lm_cuda_open_batched_matmul(device);
    lm_install_single_jobs(device);
    lm_cuda_install_fill(device);
    lm_cuda_install_sparse(device);
    lm_cuda_install_formula(device);
    lm_cuda_install_sums(device);
    lm_cuda_install_summaries(device);
    lm_cuda_install_linalg(device);
    lm_cuda_install_batched_qr(device);
    lm_cuda_install_embedding(device);
    lm_cuda_install_rmsnorm(device);
    lm_cuda_install_dropout(device);
    lm_cuda_install_rope(device);
    lm_cuda_install_swiglu(device);
    lm_cuda_install_cross_entropy(device);
    lm_cuda_install_adam(device);
    lm_cuda_install_attention(device);
    lm_cuda_install_qk_norm(device);
    measure_free_memory(device);
    return device->failure;
}

static const char *init_nccl(lm_device *device, const lm_cuda_nccl_id *id) {
    lm_cuda_init_nccl(device, id);
    if (lm_cuda_of(device)->nccl) measure_free_memory(device);
    return device->failure;
}

__attribute__((visibility("default"))) const lm_cuda_module lm_cuda_exports = {
    .device_bytes = sizeof(lm_device),
    .probe = probe,
    .open = open_device,
    .get_nccl_id = lm_cuda_get_nccl_id,
    .init_nccl = init_nccl,
};
