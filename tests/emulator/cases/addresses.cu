/* These cases cover what a kernel and the host may touch, and the limits on a launch. */
#include "tests/emulator/cases/cases.h"

struct view {
    float *data;
};

static __global__ void copy_kernel(view to, const float *from) {
    reinterpret_cast<float4 *>(to.data)[threadIdx.x] = reinterpret_cast<const float4 *>(from)[threadIdx.x];
}

static test_case global_memory("global_memory", [] {
    stream s;
    std::vector<float> numbers = tabulate<float>(132, [](int i) { return i; }), host(132);
    device_array<float> from(s, numbers), to(132);
    float *source = from.data, *target = to.data;
    if (has_fault("host_argument")) source = numbers.data();
    if (has_fault("host_member")) target = host.data();
    if (has_fault("misaligned")) source += 2;
    if (has_fault("overrun")) target += 8;
    if (has_fault("underrun")) source -= 4;
    if (has_fault("freed")) source = device_array<float>(132).data;
    if (has_fault("host_touches")) expect(to.data[0] == 0);
    s.launch(copy_kernel, 1, 32, 0, view{target}, source);
    std::vector<float> got = to.read(s);
    for (int i = 0; i < 132; i++)
        expect(i < 128 ? got[i] == numbers[i] : isnan(got[i]));
});

static __global__ void far_kernel(float *x, int row, int64_t stride, bool narrow) {
    x[narrow ? (int32_t)(row * stride) : row * stride] = x[0] + 1;
}

/* These 12 GiB cost nothing, before and after they are zeroed. */
static test_case far_rows("far_rows", [] {
    constexpr int64_t STRIDE = 1 << 30;
    stream s;
    device_array<float> x(3 * STRIDE);
    auto element = [&](int64_t at) {
        float value;
        succeed(cudaMemcpyAsync(&value, x.data + at, sizeof value, cudaMemcpyDeviceToHost, s.handle));
        succeed(cudaStreamSynchronize(s.handle));
        return value;
    };
    expect(isnan(element(STRIDE)));
    succeed(cudaMemsetAsync(x.data, 0, (x.count - 1) * sizeof(float), s.handle));
    s.launch(far_kernel, 1, 1, 0, x.data, 2, STRIDE, has_fault("narrow_index"));
    expect(element(2 * STRIDE) == 1 && element(3 * STRIDE - 2) == 0 && isnan(element(3 * STRIDE - 1)));
});

static __device__ __forceinline__ float through_a_variable(float value, bool writes) {
    __shared__ float held[32];
    if (writes) held[threadIdx.x] = value;
    __syncwarp();
    return held[threadIdx.x];
}

struct shared_faults {
    bool dynamic_unwritten, inlined_unwritten;
    int dynamic_shift, static_shift, local_shift;
};

static __device__ __attribute__((noinline)) void put(float *to, int at, float value) {
    to[at] = value;
}

/* Block 1 must not find what block 0 left. */
template <int COUNT> static __global__ void shared_kernel(float *x, shared_faults faults) {
    __shared__ float fixed[COUNT];
    float *dynamic = static_cast<float *>(dynamic_shared()), local[4];
    int lane = (int)threadIdx.x;
    if (!faults.dynamic_unwritten || blockIdx.x == 0) dynamic[lane + faults.dynamic_shift] = 1;
    put(fixed, lane + faults.static_shift, 2);
    put(local, lane % 4 + faults.local_shift, 3);
    __syncwarp();
    x[blockIdx.x * COUNT + lane] = dynamic[lane] + fixed[lane] + local[lane % 4] +
                                   through_a_variable(4, !faults.inlined_unwritten || blockIdx.x == 0);
}

static test_case shared_memory("shared_memory", [] {
    stream s;
    device_array<float> x(64);
    s.launch(shared_kernel<32>, 2, 32, 32 * sizeof(float), x.data,
             shared_faults{has_fault("dynamic_unwritten"), has_fault("inlined_unwritten"), has_fault("dynamic_overrun"),
                           has_fault("static_overrun"), has_fault("local_overrun")});
    expect(x.read(s) == std::vector<float>(64, 10));
});

template <class T, int N> struct bounds { static constexpr int THREADS = N; };

template <int N> static __global__ void __launch_bounds__(bounds<float, N>::THREADS, 2) bounded_kernel() {
    __shared__ char kibibyte[1024];
    static_cast<volatile char *>(kibibyte)[threadIdx.x] = 0;
}

static __global__ void unbounded_kernel() {}

template <int BYTES> struct ballast { char bytes[BYTES]; };

template <int BYTES> static __global__ void heavy_kernel(int, ballast<BYTES>) {}

/* The emulated GPU lets a block opt in to 99 KiB. */
static test_case limits("limits", [] {
    stream s;
    s.launch(unbounded_kernel, has_fault("empty_grid") ? 0 : 1, dim3(32, has_fault("threads") ? 33 : 32), 0);
    s.launch(unbounded_kernel, dim3(1, has_fault("grid_height") ? 65536 : 65535), 1, 0);
    s.launch(unbounded_kernel, 1, dim3(1, 1, has_fault("block_depth") ? 65 : 64), 0);
    s.launch(bounded_kernel<256>, 1, 256, 0);
    s.launch(bounded_kernel<96>, 1, has_fault("bounds") ? 97 : 96, (47 << 10) + has_fault("no_opt_in"));
    succeed(cudaFuncSetAttribute(reinterpret_cast<const void *>(bounded_kernel<96>),
                                 cudaFuncAttributeMaxDynamicSharedMemorySize, (98 << 10) + has_fault("opt_in_limit")));
    s.launch(bounded_kernel<96>, 1, 96, (98 << 10) + has_fault("past_opt_in"));
    s.launch(heavy_kernel<4000>, 1, 1, 0, 0, ballast<4000>());
    if (has_fault("parameters")) s.launch(heavy_kernel<32761>, 1, 1, 0, 0, ballast<32761>());
    succeed(cudaStreamSynchronize(s.handle));
});
