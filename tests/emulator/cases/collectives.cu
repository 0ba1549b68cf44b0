/* These cases run NCCL between this process and a child. */
#include <nccl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "tests/emulator/cases/cases.h"

constexpr int COUNT = 70001; /* This spans more than one of the stand-in's chunks. */

static void succeed(ncclResult_t result) {
    expect(result == ncclSuccess, ncclGetErrorString(result));
}

static void on_two_ranks(void (*body)(ncclComm_t comm, int rank)) {
    ncclUniqueId id;
    ncclComm_t comm;
    succeed(ncclGetUniqueId(&id));
    pid_t child = fork();
    int rank = child == 0, status;
    if (rank == 1 && has_fault("never_starts")) _Exit(0);
    succeed(cudaSetDevice(has_fault("one_device") ? 0 : rank));
    succeed(ncclCommInitRank(&comm, 2, id, rank));
    body(comm, rank);
    succeed(ncclCommDestroy(comm));
    if (rank == 0) expect(waitpid(child, &status, 0) == child && status == 0, "rank 1 failed");
}

static void sum_two_parts(ncclComm_t comm, int rank) {
    stream s, other;
    std::vector<float> own = tabulate<float>(COUNT + 5, [&](int i) { return i * (rank + 1); });
    device_array<float> x(s, own);
    auto sum = [&](float *at, size_t count) {
        ncclDataType_t type = rank == 1 && has_fault("type") ? ncclInt32 : ncclFloat32;
        succeed(ncclAllReduce(at, at, count, type, ncclSum, comm, has_fault("unordered") ? other.handle : s.handle));
    };
    if (rank == 1 && has_fault("leaves")) return;
    bool swapped = rank == 1 && has_fault("order");
    succeed(ncclGroupStart());
    if (swapped) sum(x.data + COUNT, 5);
    sum(has_fault("host_pointer") ? own.data() : x.data, COUNT - (rank == 1 && has_fault("count")));
    if (rank == 1 && has_fault("grouping")) succeed(ncclGroupEnd()), succeed(ncclGroupStart());
    if (!swapped) sum(x.data + COUNT, has_fault("overrun") ? 6 : 5);
    if (!has_fault("open_group")) succeed(ncclGroupEnd());
    succeed(cudaStreamSynchronize(other.handle));
    expect(x.read(s) == tabulate<float>(COUNT + 5, [](int i) { return 3 * i; }));
}

static test_case all_reduce("all_reduce", [] { on_two_ranks(sum_two_parts); });

/* The first part is reduced to rank 1, which broadcasts the second part and reads it meanwhile. */
static void reduce_and_broadcast(ncclComm_t comm, int rank) {
    stream s, other;
    device_array<float> x(s, tabulate<float>(2 * COUNT, [&](int i) { return i * (rank + 1); }));
    float *second = x.data + COUNT - has_fault("overlap");
    device_array<float> seen(s, {0});
    int root = has_fault("no_such_root") ? 2 : has_fault("root") ? rank : 1;
    succeed(cudaStreamSynchronize(s.handle));
    succeed(ncclGroupStart());
    if (rank == 0 && has_fault("kind"))
        succeed(ncclAllReduce(x.data, x.data, COUNT, ncclFloat32, ncclSum, comm, s.handle));
    else
        succeed(ncclReduce(x.data, rank == root ? x.data : nullptr, COUNT, ncclFloat32, ncclSum, root, comm, s.handle));
    succeed(
        ncclBroadcast(rank == root ? second : nullptr, second, sizeof(float) * COUNT, ncclUint8, root, comm, s.handle));
    succeed(ncclGroupEnd());
    if (rank == 1 || has_fault("early_read"))
        succeed(cudaMemcpyAsync(seen.data, second, sizeof(float), cudaMemcpyDeviceToDevice, other.handle));
    if (rank == 0 && has_fault("early_write")) succeed(cudaMemsetAsync(x.data, 0, sizeof(float), other.handle));
    expect(x.read(s) == tabulate<float>(2 * COUNT, [&](int i) { return i * (i >= COUNT ? 2 : rank == 1 ? 3 : 1); }));
    succeed(cudaStreamSynchronize(other.handle));
}

static test_case rooted("rooted", [] { on_two_ranks(reduce_and_broadcast); });

/* The keys reverse the ranks of `both`, so its root 0 is rank 1, and only rank 0 is in `alone`. */
static void split_and_alternate(ncclComm_t comm, int rank) {
    stream s, other;
    device_array<int> x(s, {rank + 1}), y(s, {rank + 1});
    ncclComm_t both, alone;
    succeed(cudaStreamSynchronize(s.handle));
    if (has_fault("outstanding")) succeed(ncclAllReduce(x.data, x.data, 1, ncclInt32, ncclSum, comm, s.handle));
    succeed(ncclCommSplit(comm, has_fault("color") ? -2 : 7, -rank, &both, nullptr));
    succeed(ncclCommSplit(comm, rank == 0 ? 0 : NCCL_SPLIT_NOCOLOR, 0, &alone, nullptr));
    expect((alone != nullptr) == (rank == 0));
    bool swapped = rank == 1 && has_fault("order");
    auto sum = [&] { succeed(ncclAllReduce(x.data, x.data, 1, ncclInt32, ncclSum, comm, s.handle)); };
    if (has_fault("one_group")) succeed(ncclGroupStart());
    if (!swapped) sum();
    succeed(ncclBroadcast(y.data, y.data, 1, ncclInt32, 0, both, has_fault("two_streams") ? other.handle : s.handle));
    if (swapped) sum();
    if (has_fault("one_group")) succeed(ncclGroupEnd());
    if (alone) succeed(ncclAllReduce(x.data, x.data, 1, ncclInt32, ncclSum, alone, s.handle));
    expect(x.read(s)[0] == 3 && y.read(s)[0] == 2);
    succeed(ncclCommDestroy(alone));
    succeed(ncclCommDestroy(both));
}

static test_case split("split", [] { on_two_ranks(split_and_alternate); });

/* After one bad call, nothing of its group runs. */
static test_case spoilt_group("spoilt_group", [] {
    on_two_ranks([](ncclComm_t comm, int rank) {
        stream s;
        device_array<int> x(s, {rank + 1});
        succeed(ncclGroupStart());
        succeed(ncclAllReduce(x.data, x.data, 1, ncclInt32, ncclSum, comm, s.handle));
        if (has_fault("no_such_root")) ncclBroadcast(x.data, x.data, 1, ncclInt32, 2, comm, s.handle);
        ncclResult_t result = ncclGroupEnd();
        expect(x.read(s)[0] == 3, ncclGetErrorString(result));
    });
});

/* Rank 1 makes no further call until rank 0 has its result. */
static test_case busy_host("busy_host", [] {
    static int channel[2];
    expect(pipe(channel) == 0);
    on_two_ranks([](ncclComm_t comm, int rank) {
        stream s;
        device_array<int> x(s, {rank + 1});
        succeed(ncclAllReduce(x.data, x.data, 1, ncclInt32, ncclMax, comm, s.handle));
        char signal = 0;
        if (rank == 1) expect(read(channel[0], &signal, 1) == 1);
        expect(x.read(s)[0] == 2);
        if (rank == 0) expect(write(channel[1], &signal, 1) == 1);
    });
});

/* A host that polls learns that the other rank has gone, and can abort. */
static test_case lost_rank("lost_rank", [] {
    ncclUniqueId id;
    ncclComm_t comm;
    succeed(ncclGetUniqueId(&id));
    signal(SIGCHLD, SIG_IGN); /* The child then does not linger as a zombie. */
    int rank = fork() == 0;
    succeed(cudaSetDevice(rank));
    succeed(ncclCommInitRank(&comm, 2, id, rank));
    if (rank == 1) _Exit(0);
    stream s;
    device_array<float> x(s, {1});
    succeed(ncclAllReduce(x.data, x.data, 1, ncclFloat32, ncclSum, comm, s.handle));
    ncclResult_t state = ncclSuccess;
    while (state == ncclSuccess) {
        expect(cudaStreamQuery(s.handle) == cudaErrorNotReady);
        succeed(ncclCommGetAsyncError(comm, &state));
    }
    expect(state == ncclRemoteError && strstr(ncclGetLastError(comm), "rank 1, which has left"));
    succeed(ncclCommAbort(comm));
    succeed(cudaStreamSynchronize(s.handle));
});
