/* This stands in for NCCL's communicators and groups. A collective is work on a stream.
 *
 * Using a tensor before wait_collectives has covered it is a race between streams. These are faults too: two ranks
 * on one device; collectives that differ in kind, root, count, type, order or grouping; two in a group that use the
 * same bytes, where one writes; a split while the parent has work outstanding; collectives of two communicators with
 * no order between them; and a rank that leaves or never comes. Once another thread polls ncclCommGetAsyncError, a
 * wait for a rank that has left lasts until ncclCommAbort instead.
 *
 * The back end assumes the following of the real library.
 *   - Collectives work in place. A group reaches the stream at ncclGroupEnd, which may wait for other ranks, and
 *     ncclCommAbort ends running work (nccl.h).
 *   - ncclCommSplit orders ranks by key, and needs an idle parent. Several communicators are safe if all ranks issue
 *     their collectives in one order, and none run side by side (the user guide's "Creating a Communicator").
 *   - A broadcast in place does not write its root's buffer (NCCL's src/device/broadcast.h).
 *   - Any thread may use a communicator, one at a time, and NCCL_RUNTIME_CONNECT=0 connects at the start (the guide's
 *     "Thread Safety" and "Environment Variables").
 *   - Without NVLS, the same calls over the same links give the same bits. NVIDIA does not promise that, but its
 *     maintainers say so in https://github.com/NVIDIA/nccl/issues/1497. */
#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstring>
#include <deque>
#include <thread>

#include "tests/emulator/libraries/clique.h"
#include "tests/emulator/machine/context.h"
#include "tests/emulator/machine/memory.h"
#include "tests/emulator/machine/report.h"
#include "tests/emulator/machine/settings.h"
#include "tests/emulator/machine/streams.h"

using namespace emulator;

struct ncclComm {
    clique ranks;
    std::string name; /* This names the shared memory. */
    int splits = 0;
    bool finalized = false;
    std::atomic<bool> closed = false, is_broken = false;
    std::thread::id maker = std::this_thread::get_id();
    std::atomic<bool> is_watched = false; /* Another thread polls the communicator, and can abort a wait. */
    std::deque<moment> unfinished;        /* These are the moments at which the collectives end. */
};

namespace {

struct collective {
    const char *name;
    collective_args what;
    ncclComm_t comm;
    cudaStream_t stream;
};

struct library {
    std::deque<ncclComm> communicators;
    int group_depth = 0;
    std::vector<collective> grouped;
    ncclResult_t group_result = ncclSuccess;
    std::string last_problem;
};

} // namespace

static const char ID_PREFIX[] = "/lmsuite-emulated-nccl-";

static library &the() {
    return lasting<library>();
}

static ncclResult_t problem(ncclResult_t result, const std::string &reason) {
    the().last_problem = reason;
    if (the().group_depth) the().group_result = result;
    return refuse(result, "NCCL: " + reason);
}

static bool is_live(ncclComm_t comm) {
    return std::any_of(the().communicators.begin(), the().communicators.end(),
                       [&](const ncclComm &known) { return &known == comm && !known.closed; });
}

static ncclResult_t communicator_call(const char *call, ncclComm_t comm, const std::function<ncclResult_t()> &body) {
    auto held = enter();
    return is_live(comm) ? body() : problem(ncclInvalidArgument, format("%s: not a live communicator", call));
}

static void forget_finished(ncclComm_t comm) {
    while (!comm->unfinished.empty() && has_passed(comm->unfinished.front()))
        comm->unfinished.pop_front();
}

/* A GPU works on while its host does something else, such as waiting in MPI for the very rank that needs this one's
 * collective. So a collective that another rank waits for runs once the host has stopped making calls. */
static void serve_other_ranks(ncclComm_t comm) {
    int64_t calls_seen = -1;
    for (bool closed = false, served = false; !closed;) {
        std::this_thread::sleep_for(std::chrono::milliseconds(std::exchange(served, false) ? 1 : 25));
        if_host_is_idle(calls_seen, [&] {
            closed = comm->closed;
            forget_finished(comm);
            served = !closed && !comm->unfinished.empty() && comm->ranks.is_awaited();
            if (served) run_until(moment(comm->unfinished.front()));
        });
    }
}

ncclResult_t ncclGetVersion(int *version) {
    *version = NCCL_VERSION_CODE;
    return ncclSuccess;
}

/* NCCL reads its configuration file at the first call, so a program's own settings must be there by then. */
static void trace_settings() {
    static bool done;
    auto is_on = [](const char *name) {
        const char *value = getenv(name);
        return value && strcmp(value, "0") == 0 ? "false" : "true";
    };
    if (!std::exchange(done, true))
        trace("nccl", R"("gpu": %d, "switch_sums": %s, "late_buffers": %s)", visible_devices().at(current_device()),
              is_on("NCCL_NVLS_ENABLE"), is_on("NCCL_RUNTIME_CONNECT"));
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *uniqueId) {
    trace_settings();
    *uniqueId = {};
    snprintf(uniqueId->internal, sizeof uniqueId->internal, "%s%d-%ld", ID_PREFIX, getpid(),
             (long)std::chrono::steady_clock::now().time_since_epoch().count());
    return ncclSuccess;
}

static ncclResult_t make_communicator(ncclComm_t *comm, const std::string &name, int rank_count, int rank) {
    ncclComm &made = the().communicators.emplace_back();
    made.name = name;
    if (ncclResult_t result = made.ranks.join(name.c_str(), rank_count, rank, visible_devices()[current_device()])) {
        made.ranks.leave();
        made.closed = true;
        return problem(result, made.ranks.problem());
    }
    count_held("NCCL communicators", 1);
    std::thread(serve_other_ranks, &made).detach();
    *comm = &made;
    return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank) {
    auto held = enter();
    *comm = nullptr;
    trace_settings();
    while (chosen().missing == outage::packets)
        pause();
    if (chosen().missing == outage::route) return problem(ncclSystemError, "cannot connect:\nno route to host");
    if (context_status(__func__)) return ncclUnhandledCudaError;
    if (rank < 0 || rank >= nranks) return problem(ncclInvalidArgument, format("rank %d of %d", rank, nranks));
    if (nranks > clique::MAX_RANKS) fail("NCCL: %d ranks are more than are emulated", nranks);
    if (strncmp(commId.internal, ID_PREFIX, strlen(ID_PREFIX)) != 0)
        return problem(ncclInvalidArgument, "the id is not from ncclGetUniqueId");
    return make_communicator(comm, commId.internal, nranks, rank);
}

/* Every rank of the parent must come. A new communicator orders its ranks by key, and then as the parent does. */
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *newcomm, ncclConfig_t *config) {
    *newcomm = nullptr;
    return communicator_call(__func__, comm, [&] {
        if (config || the().group_depth) fail("NCCL: ncclCommSplit with a config, or in a group, is not emulated");
        if (color < 0 && color != NCCL_SPLIT_NOCOLOR) return problem(ncclInvalidArgument, format("color %d", color));
        forget_finished(comm);
        if (!comm->unfinished.empty()) fail("NCCL: ncclCommSplit while the parent has a collective outstanding");
        int self = comm->ranks.rank(), rank_count = 0, rank = 0, split = comm->splits++;
        std::vector<std::array<int, 2>> asked(comm->ranks.size());
        asked[self] = {color, key};
        if (!comm->ranks.run(
                {pattern::all_reduce, asked.data(), asked.data(), 2 * asked.size(), ncclInt32, ncclSum, 0, 0}))
            return problem(ncclRemoteError, comm->ranks.problem());
        if (color == NCCL_SPLIT_NOCOLOR) return ncclSuccess;
        for (int other = 0; other < comm->ranks.size(); other++) {
            if (asked[other][0] != color) continue;
            rank_count++;
            rank += std::pair(asked[other][1], other) < std::pair(key, self);
        }
        return make_communicator(newcomm, format("%s-%d-%d", comm->name.c_str(), split, color), rank_count, rank);
    });
}

static footprint footprint_of(const collective_args &what) {
    footprint touched;
    if (what.from) touched.read.add(what.from, what.count * bytes_of(what.type));
    if (what.to) touched.written.add(what.to, what.count * bytes_of(what.type));
    return touched;
}

/* NCCL's kernels wait for their peers, so those of two communicators can deadlock unless one comes after the other. */
static void check_order_among_communicators(const collective &call) {
    moment start = end_of(call.stream);
    for (ncclComm &other : the().communicators) {
        if (&other == call.comm || other.closed) continue;
        forget_finished(&other);
        if (other.unfinished.empty()) continue;
        const moment &end = other.unfinished.back();
        for (size_t i = 0; i < end.size(); i++)
            if (end[i] > (i < start.size() ? start[i] : 0)) fail("NCCL: two communicators' collectives have no order");
    }
}

/* The collectives of one communicator run in the order of their calls, whatever their streams. */
static void issue(const collective &call) {
    auto [name, what, comm, stream] = call;
    size_t bytes = what.count * bytes_of(what.type);
    forget_finished(comm);
    if (!comm->unfinished.empty()) order_after(stream, comm->unfinished.back());
    check_order_among_communicators(call);
    trace("collective", R"("stream": %d, "name": "%s", "bytes": %zu)", number_of(stream), name_of(what.kind), bytes);
    comm->unfinished.push_back(enqueue(stream, name, [call](footprint &touched) {
        if (call.comm->closed) return true;
        if (!call.comm->ranks.run(call.what)) {
            if (!call.comm->is_broken) the().last_problem = call.comm->ranks.problem();
            call.comm->is_broken = true;
            return call.comm->is_watched && call.comm->ranks.await_abort();
        }
        touched = footprint_of(call.what);
        return true;
    }));
}

static void check_buffer(const void *buffer, const collective_args &what) {
    if (space_of(buffer) == space::pageable) fail("NCCL: a buffer is a host pointer");
    if (!is_allocated(buffer, what.count * bytes_of(what.type)))
        fail("NCCL: a buffer is not inside one live allocation");
    if ((uintptr_t)buffer % bytes_of(what.type)) fail("NCCL: a buffer is misaligned");
}

/* Off the root, a broadcast's source and a reduction's target are not used. A broadcast in place only reads its
 * root's buffer. */
static ncclResult_t ask_for(const char *call, collective_args what, ncclComm_t comm, cudaStream_t stream) {
    return communicator_call(call, comm, [&] {
        if (context_status(call) || stream_status(call, stream)) return ncclUnhandledCudaError;
        if (comm->finalized) return problem(ncclInvalidUsage, "a collective after ncclCommFinalize");
        if (what.root < 0 || what.root >= comm->ranks.size())
            return problem(ncclInvalidArgument, format("%s: root %d of %d ranks", call, what.root, comm->ranks.size()));
        if (!bytes_of(what.type) ||
            (what.operation != ncclSum && what.operation != ncclMax && what.operation != ncclMin))
            fail("NCCL: type %d with operation %d is not emulated", what.type, what.operation);
        if (!what.count) return ncclSuccess;
        bool is_root = comm->ranks.rank() == what.root;
        if (is_root || what.kind != pattern::broadcast)
            check_buffer(what.from, what);
        else
            what.from = nullptr;
        if (is_root || what.kind != pattern::reduce)
            check_buffer(what.to, what);
        else
            what.to = nullptr;
        if (what.from && what.to && what.from != what.to &&
            (size_t)labs((const char *)what.from - (const char *)what.to) < what.count * bytes_of(what.type))
            fail("NCCL: the buffers overlap, but are not the same");
        if (what.kind == pattern::broadcast && what.from == what.to) what.to = nullptr;
        collective asked = {call, what, comm, stream};
        if (the().group_depth)
            the().grouped.push_back(asked);
        else
            issue(asked);
        return ncclSuccess;
    });
}

ncclResult_t ncclAllReduce(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
    return ask_for(__func__, {pattern::all_reduce, sendbuff, recvbuff, count, datatype, op, 0}, comm, stream);
}

ncclResult_t ncclReduce(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype, ncclRedOp_t op,
                        int root, ncclComm_t comm, cudaStream_t stream) {
    return ask_for(__func__, {pattern::reduce, sendbuff, recvbuff, count, datatype, op, root}, comm, stream);
}

ncclResult_t ncclBroadcast(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype, int root,
                           ncclComm_t comm, cudaStream_t stream) {
    return ask_for(__func__, {pattern::broadcast, sendbuff, recvbuff, count, datatype, ncclSum, root}, comm, stream);
}

/* A group may become one launch, in which its collectives run side by side. */
static void check_independence(const std::vector<collective> &group) {
    std::vector<footprint> earlier;
    for (const collective &asked : group) {
        footprint touched = footprint_of(asked.what);
        for (footprint &other : earlier)
            if (touched.conflict(other)) fail("NCCL: two collectives of a group use the same bytes, and one writes");
        earlier.push_back(touched);
    }
}

ncclResult_t ncclGroupStart() {
    auto held = enter();
    the().group_depth++;
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
    auto held = enter();
    if (!the().group_depth) return problem(ncclInvalidUsage, "ncclGroupEnd: not in a group");
    if (--the().group_depth) return ncclSuccess;
    std::vector<collective> group = std::exchange(the().grouped, {});
    if (the().group_result) return std::exchange(the().group_result, ncclSuccess);
    check_independence(group);
    for (collective &asked : group) {
        if (asked.comm != group[0].comm) fail("NCCL: two communicators' collectives have no order in one group");
        asked.what.group_size = group.size(); /* NCCL's division among channels depends on the whole group. */
        issue(asked);
    }
    return ncclSuccess;
}

/* This, ncclGetLastError and the start of ncclCommAbort take no lock, which a wait in another thread would hold. */
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *asyncError) {
    if (!is_live(comm)) return refuse(ncclInvalidArgument, "NCCL: ncclCommGetAsyncError: not a live communicator");
    if (std::this_thread::get_id() != comm->maker) comm->is_watched = true;
    *asyncError = comm->is_broken ? ncclRemoteError : ncclSuccess;
    return ncclSuccess;
}

static ncclResult_t flush(const char *call, ncclComm_t comm) {
    comm->finalized = true;
    if (!comm->unfinished.empty() && wait_until(call, comm->unfinished.back(), 0)) return ncclUnhandledCudaError;
    return ncclSuccess;
}

static void close_communicator(ncclComm_t comm) {
    comm->ranks.leave();
    comm->closed = true;
    count_held("NCCL communicators", -1);
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
    const char *call = __func__;
    return communicator_call(call, comm, [&] {
        return comm->finalized ? problem(ncclInvalidArgument, "finalized twice") : flush(call, comm);
    });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    const char *call = __func__;
    if (!comm) return ncclSuccess;
    return communicator_call(call, comm, [&] {
        ncclResult_t result = flush(call, comm);
        close_communicator(comm);
        return result;
    });
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
    if (!comm) return ncclSuccess;
    while (chosen().abort_hangs)
        pause();
    if (is_live(comm)) comm->ranks.abort();
    return communicator_call(__func__, comm, [&] {
        close_communicator(comm);
        return ncclSuccess;
    });
}

const char *ncclGetLastError(ncclComm_t) {
    return the().last_problem.c_str();
}

const char *ncclGetErrorString(ncclResult_t result) {
    switch (result) {
    case ncclSuccess: return "no error";
    case ncclUnhandledCudaError: return "unhandled cuda error";
    case ncclSystemError: return "unhandled system error";
    case ncclInvalidArgument: return "invalid argument";
    case ncclInvalidUsage: return "invalid usage";
    case ncclRemoteError: return "remote process exited or there was a network error";
    default: return "unknown result code";
    }
}
