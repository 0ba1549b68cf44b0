/* This stands in for the CUDA runtime's streams and events. */
#include <algorithm>
#include <deque>

#include "tests/emulator/machine/context.h"
#include "tests/emulator/machine/report.h"
#include "tests/emulator/machine/streams.h"

using namespace emulator;

struct CUevent_st {
    bool destroyed = false;
    moment recorded;
    int stream_number = 0;
};

using event_list = std::deque<CUevent_st>;

static cudaError_t event_call(const char *call, cudaEvent_t event, const std::function<cudaError_t()> &body) {
    return runtime_call(call, [&] {
        for (const CUevent_st &known : lasting<event_list>())
            if (&known == event && !known.destroyed) return body();
        return refuse(cudaErrorInvalidResourceHandle, format("%s: not a live event", call));
    });
}

/* Work is not ready when first asked about; asking again amounts to waiting for it. */
static cudaError_t query(const char *call, const moment &when, int stream_number) {
    auto &asked = lasting<std::vector<moment>>();
    asked.erase(std::remove_if(asked.begin(), asked.end(), has_passed), asked.end());
    if (!has_passed(when) && std::find(asked.begin(), asked.end(), when) == asked.end()) {
        asked.push_back(when);
        return cudaErrorNotReady;
    }
    bool blocked = !has_passed(when);
    if (!run_until(when)) return cudaErrorNotReady;
    trace("wait", R"("call": "%s", "stream": %d, "blocked": %s)", call, stream_number, blocked ? "true" : "false");
    observe(when);
    return sticky_error();
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *leastPriority, int *greatestPriority) {
    return runtime_call(__func__, [&] {
        if (leastPriority) *leastPriority = 0;
        if (greatestPriority) *greatestPriority = -5;
        return cudaSuccess;
    });
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *pStream, unsigned flags, int priority) {
    return runtime_call(__func__, [&] {
        if (flags & ~cudaStreamNonBlocking) return refuse(cudaErrorInvalidValue, "unknown stream flags");
        *pStream = make_stream();
        count_held("streams", 1);
        trace("stream", R"("stream": %d, "priority": %d)", number_of(*pStream), priority);
        return cudaSuccess;
    });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *pStream, unsigned flags) {
    return cudaStreamCreateWithPriority(pStream, flags, 0);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    return stream_call(__func__, stream, [&] {
        drop_stream(stream);
        count_held("streams", -1);
        return cudaSuccess;
    });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    const char *call = __func__;
    return stream_call(call, stream, [&] { return wait_until(call, end_of(stream), number_of(stream)); });
}

cudaError_t cudaDeviceSynchronize() {
    const char *call = __func__;
    return runtime_call(call, [&] { return wait_until(call, end_of_all_streams(), 0); });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
    const char *call = __func__;
    return stream_call(call, stream, [&] { return query(call, end_of(stream), number_of(stream)); });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    const char *call = __func__;
    return event_call(call, event, [&] {
        if (cudaError_t error = stream_status(call, stream)) return error;
        if (flags != cudaEventWaitDefault) return refuse(cudaErrorInvalidValue, "cudaStreamWaitEvent: flags");
        order_after(stream, event->recorded);
        trace("order", R"("stream": %d, "after": %d)", number_of(stream), event->stream_number);
        return cudaSuccess;
    });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    return runtime_call(__func__, [&] {
        if (flags & ~(cudaEventBlockingSync | cudaEventDisableTiming))
            return refuse(cudaErrorInvalidValue, "unknown event flags");
        *event = &lasting<event_list>().emplace_back();
        count_held("events", 1);
        return cudaSuccess;
    });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    return event_call(__func__, event, [&] {
        event->destroyed = true;
        count_held("events", -1);
        return cudaSuccess;
    });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    const char *call = __func__;
    return event_call(call, event, [&] {
        if (cudaError_t error = stream_status(call, stream)) return error;
        event->recorded = end_of(stream);
        event->stream_number = number_of(stream);
        trace("record", R"("stream": %d)", number_of(stream));
        return cudaSuccess;
    });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    const char *call = __func__;
    return event_call(call, event, [&] { return wait_until(call, event->recorded, event->stream_number); });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    const char *call = __func__;
    return event_call(call, event, [&] { return query(call, event->recorded, event->stream_number); });
}
