/* These faults make copies and collectives wrong, or leave them unordered with the work around them. */
#include <vector>

#include "tests/emulator/faults/faults.h"

/* A dropped call of the CUDA runtime does nothing, and reports success. */
static struct {
    bool waits_of_the_computing_stream, waits_of_other_streams;
    bool waits_for_events, waits_for_streams, destruction_of_streams;
} dropped;

/* The linker sends the back end's calls to these wrappers. */
extern "C" {
decltype(cudaStreamWaitEvent) __real_cudaStreamWaitEvent;
decltype(cudaEventSynchronize) __real_cudaEventSynchronize;
decltype(cudaStreamSynchronize) __real_cudaStreamSynchronize;
decltype(cudaStreamDestroy) __real_cudaStreamDestroy;

cudaError_t __wrap_cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    bool computes = real.state && stream == lm_cuda_of(&real)->stream;
    if (computes ? dropped.waits_of_the_computing_stream : dropped.waits_of_other_streams) return cudaSuccess;
    return __real_cudaStreamWaitEvent(stream, event, flags);
}

cudaError_t __wrap_cudaEventSynchronize(cudaEvent_t event) {
    return dropped.waits_for_events ? cudaSuccess : __real_cudaEventSynchronize(event);
}

cudaError_t __wrap_cudaStreamSynchronize(cudaStream_t stream) {
    return dropped.waits_for_streams ? cudaSuccess : __real_cudaStreamSynchronize(stream);
}

cudaError_t __wrap_cudaStreamDestroy(cudaStream_t stream) {
    return dropped.destruction_of_streams ? cudaSuccess : __real_cudaStreamDestroy(stream);
}
}

static fault early_collective("collectives_do_not_wait", [](lm_device *) { dropped.waits_of_other_streams = true; });
static fault unawaited("nothing_waits_for_collectives",
                       [](lm_device *) { dropped.waits_of_the_computing_stream = true; });
static fault early_reuse("staged_bytes_are_reused_in_flight", [](lm_device *) { dropped.waits_for_events = true; });
static fault leak("streams_leak", [](lm_device *) { dropped.destruction_of_streams = true; });

static fault early_download("downloads_do_not_wait", [](lm_device *table) {
    table->download = [](lm_device *device, void *host, lm_tensor from) {
        dropped.waits_for_streams = true;
        real.download(device, host, from);
        dropped.waits_for_streams = false;
    };
});

static fault early_handle("handles_end_before_their_collectives", [](lm_device *table) {
    table->start_collectives = [](lm_device *device, const lm_collective *collectives, int64_t count) {
        int64_t handle = real.start_collectives(device, nullptr, 0);
        real.start_collectives(device, collectives, count);
        return handle;
    };
});

static fault own_root("ranks_name_different_roots", [](lm_device *table) {
    table->start_collectives = [](lm_device *device, const lm_collective *collectives, int64_t count) {
        std::vector<lm_collective> changed(collectives, collectives + count);
        for (lm_collective &collective : changed)
            collective.root = device->comm->rank;
        return real.start_collectives(device, changed.data(), count);
    };
});

static fault no_replicas("replicas_do_not_sum", [](lm_device *table) {
    table->start_collectives = [](lm_device *device, const lm_collective *collectives, int64_t count) {
        return real.start_collectives(device, collectives,
                                      count > 0 && collectives->group == LM_REPLICA_GROUP ? 0 : count);
    };
});

/* The rank takes part as the others do, so only its own result is wrong. */
static fault wrong_sum("all_reduce_loses_its_last_element", [](lm_device *table) {
    table->start_collectives = [](lm_device *device, const lm_collective *collectives, int64_t count) {
        int64_t handle = real.start_collectives(device, collectives, count);
        real.wait_collectives(device, handle);
        for (const lm_collective *t = collectives; t < collectives + count; t++)
            if (t->kind == LM_ALL_REDUCE && t->x.cols > 0) real.fill(device, lm_cols(t->x, t->x.cols - 1, 1), 0);
        return handle;
    };
});
