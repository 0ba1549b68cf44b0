#include "tests/emulator/machine/context.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <optional>

#include "tests/emulator/machine/report.h"
#include "tests/emulator/machine/settings.h"
#include "tests/emulator/machine/streams.h"

namespace emulator {

static std::mutex lock;
static int64_t calls;

std::unique_lock<std::mutex> enter() {
    std::unique_lock held(lock);
    calls++;
    return held;
}

void if_host_is_idle(int64_t &calls_seen, const std::function<void()> &body) {
    std::unique_lock held(lock, std::try_to_lock);
    if (held && std::exchange(calls_seen, calls) == calls) body();
}

/* The driver reads the variable once, and an MPI may start it before the program's first call. */
static std::optional<std::string> first_visible_devices() {
    const std::string start = "CUDA_VISIBLE_DEVICES=";
    std::ifstream environment("/proc/self/environ");
    for (std::string entry; std::getline(environment, entry, '\0');)
        if (entry.compare(0, start.size(), start) == 0) return entry.substr(start.size());
    return {};
}

/* The list ends before its first entry that is not a device. */
static std::vector<int> *list_visible_devices() {
    auto *devices = new std::vector<int>();
    std::optional<std::string> variable = first_visible_devices();
    const char *list = variable ? variable->c_str() : nullptr;
    for (int device = 0; !list && device < chosen().devices; device++)
        devices->push_back(device);
    for (char *end; list; list = *end == ',' ? end + 1 : nullptr) {
        long device = strtol(list, &end, 10);
        if (end == list || device < 0 || device >= chosen().devices) break;
        devices->push_back((int)device);
    }
    return devices;
}

const std::vector<int> &visible_devices() {
    static const std::vector<int> *devices = list_visible_devices();
    return *devices;
}

/* A runtime works with any driver of its own major version, or a later one. */
cudaError_t driver_status() {
    if (chosen().driver / 1000 < CUDART_VERSION / 1000) return cudaErrorInsufficientDriver;
    if (chosen().missing == outage::fabric) return cudaErrorSystemNotReady;
    return visible_devices().empty() ? cudaErrorNoDevice : cudaSuccess;
}

int &current_device() {
    static thread_local int device;
    return device;
}

cudaError_t &last_error() {
    static thread_local cudaError_t error;
    return error;
}

cudaError_t context_status(const char *call) {
    if (cudaError_t error = driver_status()) return error;
    static const int used_device = current_device();
    if (current_device() != used_device)
        fail("%s: device %d is current, but this process has used device %d", call, current_device(), used_device);
    return sticky_error();
}

cudaError_t stream_status(const char *call, cudaStream_t stream) {
    if (!stream || stream == cudaStreamLegacy || stream == cudaStreamPerThread)
        fail("%s: the default stream is not emulated", call);
    return is_stream(stream) ? cudaSuccess
                             : refuse(cudaErrorInvalidResourceHandle, format("%s: not a live stream", call));
}

cudaError_t remember(cudaError_t result) {
    if (result != cudaSuccess && result != cudaErrorNotReady) last_error() = result;
    return result;
}

cudaError_t runtime_call(const char *call, const std::function<cudaError_t()> &body) {
    auto held = enter();
    cudaError_t error = context_status(call);
    return remember(error ? error : body());
}

cudaError_t stream_call(const char *call, cudaStream_t stream, const std::function<cudaError_t()> &body) {
    return runtime_call(call, [&] {
        cudaError_t error = stream_status(call, stream);
        return error ? error : body();
    });
}

cudaError_t wait_until(const char *call, const moment &when, int stream_number) {
    trace("wait", R"("call": "%s", "stream": %d, "blocked": %s)", call, stream_number,
          has_passed(when) ? "false" : "true");
    if (!run_until(when))
        fail("%s would never return: it waits for a collective that another rank does not join", call);
    observe(when);
    return sticky_error();
}

} // namespace emulator
