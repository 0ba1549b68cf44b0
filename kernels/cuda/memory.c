/* This file allocates device memory, and copies through a pinned staging buffer. An upload returns once its bytes are
 * in that buffer, so the host reads the next micro-batches while the device computes this one. */
#include "kernels/cuda/internal.h"

#include <stdlib.h>

#include "kernels/cuda/solver.h"
#include "kernels/heartbeat.h"

enum { HALF_BYTES = 16 << 20, COPY_ALIGNMENT = 256 };

/* One half is filled while the copies from the other drain. */
struct lm_cuda_staging {
    char *memory;
    int half;
    int64_t used;
    cudaEvent_t drained[2];
    bool draining[2];
};

static void wait_for_device(lm_device *device) {
    lm_cuda *cuda = lm_cuda_of(device);
    if (device->failure) return;
    lm_cuda_begin_wait(device);
    lm_cuda_check(device, cudaStreamSynchronize(cuda->stream), "waiting for the GPU");
    lm_cuda_end_wait(device);
    lm_solver_check_failure_copy(device);
    if (device->failure) return;
    cuda->staging->used = 0;
    cuda->staging->draining[0] = cuda->staging->draining[1] = false;
}

static void wait_for_everything(lm_device *device) {
    device->wait_collectives(device, lm_cuda_of(device)->last_handle);
    wait_for_device(device);
}

/* This returns pinned bytes that no copy in flight uses. */
static char *stage(lm_device *device, int64_t bytes) {
    lm_cuda *cuda = lm_cuda_of(device);
    struct lm_cuda_staging *staging = cuda->staging;
    lm_heartbeat_beat(device->comm->heartbeat);
    if (staging->used + bytes > HALF_BYTES) {
        lm_cuda_check(device, cudaEventRecord(staging->drained[staging->half], cuda->stream), "marking copies");
        staging->draining[staging->half] = true;
        staging->half ^= 1;
        staging->used = 0;
        if (staging->draining[staging->half])
            lm_cuda_check(device, cudaEventSynchronize(staging->drained[staging->half]), "waiting for copies");
    }
    char *at = staging->memory + (int64_t)staging->half * HALF_BYTES + staging->used;
    staging->used += lm_ceil_div(bytes, COPY_ALIGNMENT) * COPY_ALIGNMENT;
    return at;
}

/* This returns the longest rectangle of t that starts at its element `first` and fits in half of the staging buffer. */
static lm_tensor piece_at(lm_tensor t, int64_t first) {
    int64_t row = first / t.cols, col = first % t.cols, most = HALF_BYTES / lm_dtype_bytes(t.dtype);
    if (t.cols > most) return lm_cols(lm_rows(t, row, 1), col, lm_min(most, t.cols - col));
    return lm_rows(t, row, lm_min(most / t.cols, t.rows - row));
}

static void copy_piece(lm_device *device, lm_tensor piece, void *pinned, enum cudaMemcpyKind kind) {
    cudaStream_t stream = lm_cuda_of(device)->stream;
    size_t width = piece.cols * lm_dtype_bytes(piece.dtype), pitch = piece.stride * lm_dtype_bytes(piece.dtype);
    bool up = kind == cudaMemcpyHostToDevice;
    void *to = up ? piece.data : pinned, *from = up ? pinned : piece.data;
    lm_cuda_check(
        device,
        piece.rows == 1 || pitch == width
            ? cudaMemcpyAsync(to, from, piece.rows * width, kind, stream)
            : cudaMemcpy2DAsync(to, up ? pitch : width, from, up ? width : pitch, width, piece.rows, kind, stream),
        up ? "copying to the GPU" : "copying from the GPU");
}

static void upload(lm_device *device, lm_tensor to, const void *host) {
    int64_t size = lm_dtype_bytes(to.dtype);
    for (int64_t done = 0, count; done < to.rows * to.cols && !device->failure; done += count) {
        lm_tensor piece = piece_at(to, done);
        count = piece.rows * piece.cols;
        char *pinned = stage(device, count * size);
        memcpy(pinned, (const char *)host + done * size, count * size);
        copy_piece(device, piece, pinned, cudaMemcpyHostToDevice);
    }
}

static void download(lm_device *device, void *host, lm_tensor from) {
    int64_t size = lm_dtype_bytes(from.dtype);
    for (int64_t done = 0, count; done < from.rows * from.cols && !device->failure; done += count) {
        lm_tensor piece = piece_at(from, done);
        count = piece.rows * piece.cols;
        char *pinned = stage(device, count * size);
        copy_piece(device, piece, pinned, cudaMemcpyDeviceToHost);
        wait_for_device(device);
        memcpy((char *)host + done * size, pinned, count * size);
    }
    if (device->failure) memset(host, 0xff, from.rows * from.cols * size); /* NaN */
}

static void *allocate(lm_device *device, int64_t bytes) {
    lm_cuda *cuda = lm_cuda_of(device);
    void *memory = NULL;
    if (device->failure) return NULL;
    cudaError_t result = cudaMalloc(&memory, bytes);
    if (result == cudaErrorMemoryAllocation) {
        cudaGetLastError(); /* This clears the error, which the next launch would otherwise report. */
        return NULL;
    }
    if (!lm_cuda_check(device, result, "allocating")) return NULL;
    lm_cuda_check(device, cudaMemsetAsync(memory, 0, bytes, cuda->stream), "zeroing new memory");
    cuda->allocated_bytes += bytes;
    device->peak_bytes = lm_max(device->peak_bytes, cuda->allocated_bytes);
    return memory;
}

static void release(lm_device *device, void *memory, int64_t bytes) {
    wait_for_everything(device);
    cudaFree(memory);
    lm_cuda_of(device)->allocated_bytes -= bytes;
}

void lm_cuda_open_memory(lm_device *device) {
    lm_cuda *cuda = lm_cuda_of(device);
    device->allocate = allocate;
    device->release = release;
    device->upload = upload;
    device->download = download;
    device->wait = wait_for_everything;
    struct lm_cuda_staging *staging = cuda->staging = lm_cuda_new_state(device, sizeof *staging);
    if (!staging) return;
    lm_cuda_check(device, cudaMallocHost((void **)&staging->memory, (size_t)2 * HALF_BYTES), "pinning host memory");
    for (int half = 0; half < 2; half++)
        lm_cuda_check(device, cudaEventCreateWithFlags(&staging->drained[half], cudaEventDisableTiming),
                      "making an event");
    cuda->scratch = allocate(device, LM_CUDA_SCRATCH_BYTES + LM_CUDA_TABLE_BYTES);
    if (!cuda->scratch) lm_cuda_check(device, cudaErrorMemoryAllocation, "allocating a workspace");
}

void lm_cuda_close_memory(lm_device *device) {
    lm_cuda *cuda = lm_cuda_of(device);
    struct lm_cuda_staging *staging = cuda->staging;
    if (!staging) return;
    if (cuda->scratch) cudaFree(cuda->scratch);
    if (staging->memory) cudaFreeHost(staging->memory);
    for (int half = 0; half < 2; half++)
        if (staging->drained[half]) cudaEventDestroy(staging->drained[half]);
    free(staging);
}
