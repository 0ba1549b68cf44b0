/* This stands in for the CUDA runtime's allocations, copies and fills.
 *
 * It checks a copy's direction, pitch, range and overlap. */
#include <algorithm>
#include <climits>
#include <cstring>

#include "tests/emulator/machine/context.h"
#include "tests/emulator/machine/memory.h"
#include "tests/emulator/machine/report.h"
#include "tests/emulator/machine/settings.h"
#include "tests/emulator/machine/streams.h"

using namespace emulator;

constexpr size_t MAX_PITCH = INT_MAX; /* cudaDeviceProp::memPitch on every GPU */

static const char *name_of(space kind) {
    return kind == space::device ? "device" : kind == space::pinned ? "pinned" : "pageable";
}

static const char *plural_of(space kind) {
    return kind == space::device ? "device allocations" : "pinned allocations";
}

static size_t free_bytes() {
    return chosen().memory_bytes - device_bytes_held();
}

static cudaError_t allocate_call(const char *call, space kind, void **pointer, size_t bytes) {
    return runtime_call(call, [&] {
        if (kind == space::device && std::max(bytes, device_bytes_for(bytes)) > free_bytes())
            return cudaErrorMemoryAllocation;
        *pointer = bytes ? allocate(kind, bytes) : nullptr;
        count_held(plural_of(kind), bytes ? 1 : 0);
        trace("allocate", R"("memory": "%s", "bytes": %zu)", name_of(kind), bytes);
        return cudaSuccess;
    });
}

/* Freeing waits for the whole device. */
static cudaError_t free_call(const char *call, space kind, void *pointer) {
    return runtime_call(call, [&] {
        if (!pointer) return cudaSuccess;
        const allocation *found = allocation_at(pointer);
        if (!found || found->begin != pointer || found->kind != kind)
            return refuse(cudaErrorInvalidValue,
                          format("%s: not the start of a live %s allocation", call, name_of(kind)));
        if (cudaError_t error = wait_until(call, end_of_all_streams(), 0)) return error;
        trace("free", R"("memory": "%s", "bytes": %zu)", name_of(kind), found->bytes);
        release(*found);
        count_held(plural_of(kind), -1);
        return cudaSuccess;
    });
}

cudaError_t cudaMalloc(void **devPtr, size_t size) {
    return allocate_call(__func__, space::device, devPtr, size);
}

cudaError_t cudaMallocHost(void **ptr, size_t size) {
    return allocate_call(__func__, space::pinned, ptr, size);
}

cudaError_t cudaHostAlloc(void **pHost, size_t size, unsigned flags) {
    if (flags != cudaHostAllocDefault) fail("cudaHostAlloc: flags are not emulated");
    return cudaMallocHost(pHost, size);
}

cudaError_t cudaFree(void *devPtr) {
    return free_call(__func__, space::device, devPtr);
}

cudaError_t cudaFreeHost(void *ptr) {
    return free_call(__func__, space::pinned, ptr);
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    return runtime_call(__func__, [&] {
        *free = free_bytes();
        *total = chosen().memory_bytes;
        return cudaSuccess;
    });
}

namespace {

struct rectangle {
    char *begin;
    size_t pitch, width, height;

    cudaError_t status(const char *call, bool pitched) const {
        if (pitched && (pitch < width || pitch > MAX_PITCH))
            return refuse(cudaErrorInvalidPitchValue,
                          format("%s: pitch %zu for rows of %zu bytes", call, pitch, width));
        if (!begin || (space_of(begin) != space::pageable && !is_allocated(begin, (height - 1) * pitch + width)))
            return refuse(cudaErrorInvalidValue, format("%s: the range is not inside one live allocation", call));
        return cudaSuccess;
    }

    void copy_from(const char *from, size_t from_pitch) const {
        for (size_t row = 0; row < height; row++)
            memcpy(begin + row * pitch, from + row * from_pitch, width);
    }

    void add_to(byte_ranges &ranges) const {
        ranges.add(begin, width, height, pitch);
    }
};

} // namespace

static cudaMemcpyKind direction_of(space to, space from) {
    if (from == space::device) return to == space::device ? cudaMemcpyDeviceToDevice : cudaMemcpyDeviceToHost;
    return to == space::device ? cudaMemcpyHostToDevice : cudaMemcpyHostToHost;
}

/* A pageable source is staged before the call returns. A pageable target only "might be" written by then. */
static task copy_task(rectangle to, rectangle from) {
    std::vector<char> staged;
    if (space_of(from.begin) == space::pageable) {
        staged.resize(from.width * from.height);
        rectangle{staged.data(), from.width, from.width, from.height}.copy_from(from.begin, from.pitch);
    }
    return [to, from, staged = std::move(staged)](footprint &touched) {
        to.add_to(touched.written);
        if (staged.empty()) from.add_to(touched.read);
        if (touched.written.common_byte(touched.read)) fail("the source and the target of a copy overlap");
        to.copy_from(staged.empty() ? from.begin : staged.data(), staged.empty() ? from.pitch : from.width);
        return true;
    };
}

static cudaError_t copy(const char *call, rectangle to, rectangle from, bool pitched, cudaMemcpyKind kind,
                        cudaStream_t stream) {
    return stream_call(call, stream, [&] {
        if (!to.width || !to.height) return cudaSuccess;
        space target = space_of(to.begin), source = space_of(from.begin);
        for (const rectangle &side : {to, from})
            if (cudaError_t error = side.status(call, pitched)) return error;
        if (kind != cudaMemcpyDefault && kind != direction_of(target, source))
            return refuse(cudaErrorInvalidValue, format("%s: the kind does not fit a copy from %s to %s memory", call,
                                                        name_of(source), name_of(target)));
        trace("copy", R"("stream": %d, "from": "%s", "to": "%s", "bytes": %zu)", number_of(stream), name_of(source),
              name_of(target), to.width * to.height);
        moment done = enqueue(stream, call, copy_task(to, from));
        return direction_of(target, source) == cudaMemcpyHostToHost ? wait_until(call, done, number_of(stream))
                                                                    : cudaSuccess;
    });
}

cudaError_t cudaMemcpyAsync(void *dst, const void *src, size_t count, cudaMemcpyKind kind, cudaStream_t stream) {
    return copy(__func__, {(char *)dst, count, count, 1}, {(char *)src, count, count, 1}, false, kind, stream);
}

cudaError_t cudaMemcpy2DAsync(void *dst, size_t dpitch, const void *src, size_t spitch, size_t width, size_t height,
                              cudaMemcpyKind kind, cudaStream_t stream) {
    return copy(__func__, {(char *)dst, dpitch, width, height}, {(char *)src, spitch, width, height}, true, kind,
                stream);
}

static cudaError_t set(const char *call, rectangle to, bool pitched, int value, cudaStream_t stream) {
    return stream_call(call, stream, [&] {
        if (!to.width || !to.height) return cudaSuccess;
        if (space_of(to.begin) == space::pageable)
            return refuse(cudaErrorInvalidValue, format("%s: a host pointer", call));
        if (cudaError_t error = to.status(call, pitched)) return error;
        trace("fill", R"("stream": %d, "bytes": %zu)", number_of(stream), to.width * to.height);
        enqueue(stream, call, [to, value](footprint &touched) {
            for (size_t row = 0; row < to.height; row++)
                fill(to.begin + row * to.pitch, value, to.width);
            to.add_to(touched.written);
            return true;
        });
        return cudaSuccess;
    });
}

cudaError_t cudaMemsetAsync(void *devPtr, int value, size_t count, cudaStream_t stream) {
    return set(__func__, {(char *)devPtr, count, count, 1}, false, value, stream);
}

cudaError_t cudaMemset2DAsync(void *devPtr, size_t pitch, int value, size_t width, size_t height, cudaStream_t stream) {
    return set(__func__, {(char *)devPtr, pitch, width, height}, true, value, stream);
}
