/* These cases cover barriers, warp operations, races and the order of threads. */
#include "tests/emulator/cases/cases.h"

constexpr unsigned ALL = 0xffffffff;

struct barrier_faults {
    bool no_first, no_second, early_exit, two_barriers, unwritten;
};

/* This reverses a block's numbers twice, through one shared array. */
static __global__ void mirror_kernel(int *x, barrier_faults faults) {
    __shared__ int held[64];
    int own = (int)threadIdx.x, value = x[blockIdx.x * 64 + own];
    if (faults.early_exit && own == 40) return;
    for (int round = 0; round < 2; round++) {
        if (!faults.unwritten || blockIdx.x == 0) held[own] = value;
        if (faults.two_barriers && own < 32) __syncthreads();
        if (!faults.no_first) __syncthreads();
        value = held[63 - own];
        if (!faults.no_second) __syncthreads();
    }
    x[blockIdx.x * 64 + own] = value;
}

static test_case barrier("barrier", [] {
    stream s;
    std::vector<int> numbers = tabulate<int>(128, [](int i) { return i % 64; });
    device_array<int> x(s, numbers);
    s.launch(mirror_kernel, 2, 64, 0, x.data,
             barrier_faults{has_fault("no_first"), has_fault("no_second"), has_fault("early_exit"),
                            has_fault("two_barriers"), has_fault("unwritten")});
    expect(x.read(s) == numbers);
});

struct lane_results {
    int64_t index, up, down, butterfly, half_warp, ballot, any, all;
};

/* Values have bits in both halves. */
static __global__ void shuffle_kernel(lane_results *results) {
    int lane = (int)threadIdx.x % 32;
    int64_t value = (int64_t)lane << 32 | lane;
    lane_results &r = results[threadIdx.x];
    r.index = __shfl_sync(ALL, value, 11, 8);
    r.up = __shfl_up_sync(ALL, value, 3, 16);
    r.down = __shfl_down_sync(ALL, value, 3, 16);
    r.butterfly = __shfl_xor_sync(ALL, value, 8, 8);
    r.half_warp = lane < 16 ? __shfl_sync(0xffff, value, 2) : __shfl_xor_sync(0xffff0000, value, 1);
    r.ballot = __ballot_sync(ALL, lane % 3 == 0);
    r.any = __any_sync(ALL, threadIdx.x == 40);
    r.all = __all_sync(ALL, threadIdx.x != 40);
}

static test_case shuffles("shuffles", [] {
    stream s;
    device_array<lane_results> results(64);
    s.launch(shuffle_kernel, 1, 64, 0, results.data);
    std::vector<lane_results> got = results.read(s);
    auto of = [](int64_t lane) { return lane << 32 | lane; };
    for (int thread = 0; thread < 64; thread++) {
        const lane_results &r = got[thread];
        int lane = thread % 32;
        expect(r.index == of(lane / 8 * 8 + 3));
        expect(r.up == of(lane % 16 < 3 ? lane : lane - 3) && r.down == of(lane % 16 > 12 ? lane : lane + 3));
        expect(r.butterfly == of(lane & ~8)); /* a group may read an earlier one, but not a later */
        expect(r.half_warp == of(lane < 16 ? 2 : lane ^ 1));
        expect(r.ballot == 0x49249249 && r.any == (thread >= 32) && r.all == (thread < 32));
    }
});

struct warp_faults {
    bool exited, missing, other_operation, no_syncwarp;
    unsigned mask;
};

static __global__ void neighbour_kernel(int *x, warp_faults faults) {
    __shared__ int held[32];
    int lane = (int)threadIdx.x;
    if (faults.exited && lane == 7) return;
    held[lane] = x[lane];
    if (!faults.no_syncwarp && !faults.exited) __syncwarp();
    if (faults.no_syncwarp) __any_sync(ALL, 1); /* the lanes meet, but their memory is not ordered */
    int value = faults.exited ? 0 : held[lane ^ 1];
    if (faults.missing && lane == 7) __syncthreads();
    if (faults.other_operation && lane == 7) __syncwarp();
    x[lane] = __shfl_xor_sync(faults.mask, value, 1);
}

static test_case warp("warp", [] {
    stream s;
    std::vector<int> numbers = tabulate<int>(32, [](int i) { return i; });
    device_array<int> x(s, numbers);
    s.launch(neighbour_kernel, 1, has_fault("short_warp") ? 30 : 32, 0, x.data,
             warp_faults{has_fault("exited"), has_fault("missing"), has_fault("other_operation"),
                         has_fault("no_syncwarp"), has_fault("narrow_mask") ? ALL - 2 : ALL});
    expect(x.read(s) == numbers);
});

/* Run one after another, rivals for a sum would still get it right. */
static __global__ void count_kernel(int *counts, int block_step, int warp_step) {
    if (threadIdx.x % 32 == 0) counts[blockIdx.x * block_step + threadIdx.x / 32 * warp_step] += 1;
}

static test_case sums("sums", [] {
    stream s;
    device_array<int> counts(s, std::vector<int>(4));
    s.launch(count_kernel, 2, 64, 0, counts.data, has_fault("two_blocks") ? 0 : 2, has_fault("two_warps") ? 0 : 1);
    std::vector<int> got = counts.read(s);
    expect(got[0] + got[1] + got[2] + got[3] == 4);
});

/* An atomic operation is no race. */
static __global__ void last_writer_kernel(int *last) {
    int block = (int)((blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x);
    int thread = (int)((threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x);
    atomicExch(last, 1000 * block + thread);
    atomicAdd(last + 1, 1000 * block + thread);
}

static test_case order("order", [] {
    stream s;
    device_array<int> last(s, {0, 0});
    s.launch(last_writer_kernel, dim3(2, 3, 4), dim3(5, 4, 3), 0, last.data);
    std::vector<int> got = last.read(s);
    expect(got[1] == 1000 * 60 * (23 * 24 / 2) + 24 * (59 * 60 / 2));
    printf("%d\n", got[0]);
});
