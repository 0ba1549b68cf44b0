/* This file checks the limits on a launch, and loops over its blocks.
 *
 * The limits are the grid and block sizes, __launch_bounds__, the bytes of parameters, and shared memory: 48 KiB, or
 * the GPU's limit after an opt-in (cuda_runtime_api.h). Shared memory holds NaN at the start of each block, and its
 * dynamic part is aligned to 16 bytes and no more. Shared variables in device functions do not count against the
 * limits. */
#include "tests/emulator/kernel/launch.h"

#include <algorithm>
#include <climits>
#include <map>
#include <memory>

#include "tests/emulator/kernel/accesses.h"
#include "tests/emulator/kernel/block.h"
#include "tests/emulator/kernel/symbols.h"
#include "tests/emulator/machine/context.h"
#include "tests/emulator/machine/memory.h"
#include "tests/emulator/machine/report.h"
#include "tests/emulator/machine/settings.h"
#include "tests/emulator/machine/streams.h"

namespace emulator {

constexpr size_t SHARED_BYTES_UNASKED = 48 << 10;
constexpr size_t PARAMETER_BYTES = CUDART_VERSION >= 12010 ? 32764 : 4096;
constexpr int OLDEST_MAJOR = 8; /* The module has no code for older GPUs. */

using opted_in_bytes = std::map<const kernel_facts *, size_t>;

static bool within(dim3 size, dim3 limit) {
    return size.x && size.y && size.z && size.x <= limit.x && size.y <= limit.y && size.z <= limit.z;
}

static cudaError_t shape_status(const kernel_facts &kernel, dim3 grid, dim3 block, size_t shared_bytes) {
    const char *name = kernel.name.c_str();
    if (!within(grid, {INT_MAX, 65535, 65535}))
        return refuse(cudaErrorInvalidConfiguration,
                      format("%s: a grid of %u x %u x %u", name, grid.x, grid.y, grid.z));
    unsigned threads = block.x * block.y * block.z;
    if (!within(block, {MAX_THREADS, MAX_THREADS, 64}) || threads > MAX_THREADS)
        return refuse(cudaErrorInvalidConfiguration,
                      format("%s: a block of %u x %u x %u", name, block.x, block.y, block.z));
    if (kernel.thread_bound && threads > kernel.thread_bound)
        return refuse(cudaErrorInvalidValue,
                      format("%s: %u threads, but its launch bounds allow %u", name, threads, kernel.thread_bound));
    if (kernel.static_shared_bytes > SHARED_BYTES_UNASKED)
        fail("%s: %zu bytes of static shared memory", name, kernel.static_shared_bytes);
    auto opted = lasting<opted_in_bytes>().find(&kernel);
    size_t limit =
        opted == lasting<opted_in_bytes>().end() ? SHARED_BYTES_UNASKED - kernel.static_shared_bytes : opted->second;
    if (shared_bytes > limit)
        return refuse(cudaErrorInvalidValue,
                      format("%s: %zu bytes of dynamic shared memory, but it may have %zu", name, shared_bytes, limit));
    return cudaSuccess;
}

static void check_parameters(const kernel_facts &kernel, std::initializer_list<kernel_parameter> parameters) {
    size_t bytes = 0;
    for (const kernel_parameter &p : parameters) {
        bytes = (bytes + p.alignment - 1) / p.alignment * p.alignment + p.bytes;
        if (p.pointer && space_of(p.pointer) == space::pageable)
            fail("%s: argument %td is a host pointer", kernel.name.c_str(), &p - parameters.begin() + 1);
    }
    if (bytes > PARAMETER_BYTES) fail("%s: %zu bytes of parameters", kernel.name.c_str(), bytes);
}

static void run_grid(const kernel_facts &kernel, dim3 grid, dim3 block, const kernel_call &call) {
    gridDim = grid;
    blockDim = block;
    int64_t count = (int64_t)grid.x * grid.y * grid.z;
    for (int64_t step = 0; step < count; step++) {
        int64_t i = chosen().reverse ? count - 1 - step : step;
        blockIdx = {(unsigned)(i % grid.x), (unsigned)(i / grid.x % grid.y), (unsigned)(i / grid.x / grid.y)};
        poison_shared_memory();
        run_block(kernel, call);
    }
}

void launch_kernel(const void *kernel, dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream,
                   std::initializer_list<kernel_parameter> parameters, const kernel_call &call, size_t call_bytes) {
    std::shared_ptr<const kernel_call> owned(call.new_copy());
    stream_call("a launch", stream, [&] {
        if (chosen().major < OLDEST_MAJOR) return cudaErrorNoKernelImageForDevice;
        const kernel_facts *facts = facts_of(kernel);
        if (!facts) return refuse(cudaErrorInvalidDeviceFunction, "a launch of something that is not a function");
        if (cudaError_t error = shape_status(*facts, grid, block, shared_bytes)) return error;
        check_parameters(*facts, parameters);
        trace("launch", R"("stream": %d, "name": "%s", "grid": [%u, %u, %u], "block": [%u, %u, %u], "shared": %zu)",
              number_of(stream), facts->name.c_str(), grid.x, grid.y, grid.z, block.x, block.y, block.z, shared_bytes);

        static int64_t launches;
        bool fails = ++launches == chosen().failing_launch;
        enqueue(stream, facts->name, [=](footprint &touched) {
            if (fails) {
                set_sticky_error(cudaErrorIllegalAddress);
                return true;
            }
            begin_accesses(*facts, shared_bytes, owned.get(), call_bytes);
            run_grid(*facts, grid, block, *owned);
            end_accesses(has_several_streams() || !chosen().trace_path.empty() ? &touched : nullptr);
            trace("ran", R"("name": "%s", "bytes": %zu)", facts->name.c_str(),
                  touched.read.total() + touched.written.total());
            return true;
        });
        return cudaSuccess;
    });
}

} // namespace emulator

using namespace emulator;

cudaError_t cudaFuncSetAttribute(const void *func, cudaFuncAttribute attr, int value) {
    return runtime_call(__func__, [&] {
        const kernel_facts *kernel = facts_of(func);
        if (!kernel) return refuse(cudaErrorInvalidDeviceFunction, "cudaFuncSetAttribute: not a kernel");
        if (attr == cudaFuncAttributePreferredSharedMemoryCarveout && value >= -1 && value <= 100) return cudaSuccess;
        if (attr != cudaFuncAttributeMaxDynamicSharedMemorySize)
            return refuse(cudaErrorInvalidValue, format("cudaFuncSetAttribute: attribute %d = %d", attr, value));
        if (value < 0 || value + kernel->static_shared_bytes > (size_t)chosen().shared_bytes_limit)
            return refuse(cudaErrorInvalidValue,
                          format("%s: %d dynamic and %zu static bytes of shared memory, but a block can opt in to %d",
                                 kernel->name.c_str(), value, kernel->static_shared_bytes,
                                 chosen().shared_bytes_limit));
        lasting<opted_in_bytes>()[kernel] = value;
        return cudaSuccess;
    });
}
