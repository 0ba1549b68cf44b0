/* All calls into the stand-ins share one lock, the driver's state, the current device and the last error. */
#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <mutex>
#include <vector>

namespace emulator {

/* The lock is held for the whole of a call, and while work runs. */
std::unique_lock<std::mutex> enter();
/* This runs `body` under the lock unless a call has begun since `calls_seen`, which it updates. */
void if_host_is_idle(int64_t &calls_seen, const std::function<void()> &body);

/* This returns the machine's numbers for the devices that CUDA_VISIBLE_DEVICES leaves. */
const std::vector<int> &visible_devices();
/* This succeeds if there is a driver that is new enough, and a device. */
cudaError_t driver_status();

int &current_device();     /* Each thread has its own, which counts among the visible devices. */
cudaError_t &last_error(); /* Each thread has its own. */

/* This succeeds if work can be issued. A process has one device, which is the one that was current at the first such
 * call. */
cudaError_t context_status(const char *call);
/* This refuses a handle that is not a live stream, and fails on the default streams, which are not emulated. */
cudaError_t stream_status(const char *call, cudaStream_t stream);

/* This makes a runtime call that needs a context. Its error stays for cudaGetLastError. */
cudaError_t runtime_call(const char *call, const std::function<cudaError_t()> &body);
cudaError_t stream_call(const char *call, cudaStream_t stream, const std::function<cudaError_t()> &body);
cudaError_t remember(cudaError_t result);

/* This blocks the host until `when`, which is a moment as streams.h defines it. */
cudaError_t wait_until(const char *call, const std::vector<int64_t> &when, int stream_number);

} // namespace emulator
