/* These cases cover streams, events, copies, errors and devices. */
#include "tests/emulator/cases/cases.h"

static __global__ void double_kernel(int *x) {
    x[threadIdx.x] *= 2;
}

static cudaEvent_t new_event() {
    cudaEvent_t event;
    succeed(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    return event;
}

/* Each stream doubles the same half in turn. The first also doubles the other half meanwhile, which is no race. */
static test_case two_streams("two_streams", [] {
    stream first, second;
    cudaEvent_t event = new_event();
    device_array<int> x(first, std::vector<int>(64, 1));
    if (has_fault("early_record")) succeed(cudaEventRecord(event, first.handle));
    first.launch(double_kernel, 1, 32, 0, x.data);
    if (!has_fault("early_record")) succeed(cudaEventRecord(event, first.handle));
    if (!has_fault("no_fork")) succeed(cudaStreamWaitEvent(second.handle, event, 0));
    second.launch(double_kernel, 1, 32, 0, x.data);
    first.launch(double_kernel, 1, 32, 0, x.data + (has_fault("overlap") ? 31 : 32));
    succeed(cudaEventRecord(event, second.handle));
    if (!has_fault("no_join")) succeed(cudaStreamWaitEvent(first.handle, event, 0));
    expect(x.read(first) == tabulate<int>(64, [](int i) { return i < 32 ? 4 : 2; }));

    second.launch(double_kernel, 1, 64, 0, x.data); /* the host's wait has ordered it */
    succeed(cudaStreamSynchronize(second.handle));
    if (!has_fault("leak")) succeed(cudaEventDestroy(event));
    if (has_fault("dead_event")) succeed(cudaEventRecord(event, first.handle));
});

static test_case pinned_copies("pinned_copies", [] {
    stream s;
    cudaEvent_t sent = new_event();
    device_array<int> x(2);
    int *pinned;
    succeed(cudaMallocHost(&pinned, 3 * sizeof(int)));
    for (int i = 0; i < 2; i++) {
        if (!has_fault("reused_early")) succeed(cudaEventSynchronize(sent));
        pinned[0] = 10 + i;
        succeed(cudaMemcpyAsync(x.data + i, pinned, sizeof(int), cudaMemcpyHostToDevice, s.handle));
        succeed(cudaEventRecord(sent, s.handle));
    }
    succeed(cudaMemcpyAsync(pinned + 1, x.data, 2 * sizeof(int), cudaMemcpyDeviceToHost, s.handle));
    if (has_fault("earlier_event"))
        succeed(cudaEventSynchronize(sent));
    else if (has_fault("one_query"))
        cudaStreamQuery(s.handle);
    else
        while (cudaStreamQuery(s.handle) == cudaErrorNotReady)
            ;
    expect(pinned[1] == 10 && pinned[2] == 11);
    succeed(cudaEventDestroy(sent));
    if (!has_fault("leak")) succeed(cudaFreeHost(pinned));
    if (has_fault("freed_twice")) succeed(cudaFreeHost(pinned));
});

/* Two rows of two go into rows of three, whose middle column is then cleared. */
static test_case rectangles("rectangles", [] {
    stream s;
    device_array<char> x(s, std::vector<char>(6, '-'));
    std::string text = "abcd";
    size_t pitch = has_fault("narrow_pitch") ? 1 : has_fault("huge_pitch") ? (size_t)1 << 31 : 3;
    succeed(cudaMemcpy2DAsync(x.data + (has_fault("overrun") ? 2 : 1), pitch, text.data(), 2, 2, 2,
                              has_fault("direction") ? cudaMemcpyDeviceToHost : cudaMemcpyHostToDevice, s.handle));
    text = "lost"; /* a pageable source has been staged */
    succeed(cudaMemset2DAsync(has_fault("host_fill") ? text.data() : x.data + 1, 3, '0', 1, 2,
                              has_fault("default_stream") ? nullptr : s.handle));
    if (has_fault("overlap")) succeed(cudaMemcpyAsync(x.data + 1, x.data, 2, cudaMemcpyDeviceToDevice, s.handle));
    expect(std::string(x.read(s).data(), 6) == "-0b-0d");
});

/* A failed allocation stays the last error until it is fetched. */
static test_case full_memory("full_memory", [] {
    stream s;
    device_array<int> x(1000), over_half_a_page((1 << 18) + 1);
    size_t free_bytes, total_bytes;
    void *rest;
    succeed(cudaMemGetInfo(&free_bytes, &total_bytes));
    expect(total_bytes - free_bytes == 4000 + (2 << 20) &&
           cudaMalloc(&rest, free_bytes + 1) == cudaErrorMemoryAllocation);
    if (!has_fault("error_left")) expect(cudaGetLastError() == cudaErrorMemoryAllocation);
    if (has_fault("other_device")) succeed(cudaSetDevice(1));
    s.launch(double_kernel, 1, 1, 0, x.data);
});

/* This prints what three launches, a wait, and a later call return. */
static test_case launches("launches", [] {
    cudaStream_t s;
    int *x;
    succeed(cudaStreamCreateWithFlags(&s, cudaStreamNonBlocking));
    succeed(cudaMalloc(&x, sizeof *x));
    for (int i = 0; i < 3; i++) {
        start_kernel(double_kernel, 1, 1, 0, s, x);
        puts(cudaGetErrorName(cudaGetLastError()));
    }
    puts(cudaGetErrorName(cudaStreamSynchronize(s)));
    cudaGetLastError();
    puts(cudaGetErrorName(cudaFree(x)));
    cudaStreamDestroy(s);
});

static test_case devices("devices", [] {
    int count = -1, driver = -1;
    cudaError_t result = cudaGetDeviceCount(&count);
    succeed(cudaDriverGetVersion(&driver));
    printf("%s %d %d\n", cudaGetErrorName(result), count, driver);
    for (int device = 0; device < count; device++) {
        cudaDeviceProp card;
        succeed(cudaGetDeviceProperties(&card, device));
        printf("%s: %d, %d.%d, %zu\n", card.name, card.uuid.bytes[15], card.major, card.minor,
               card.sharedMemPerBlockOptin >> 10);
    }
});
