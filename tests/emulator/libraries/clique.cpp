#include "tests/emulator/libraries/clique.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstring>

#include "tests/emulator/machine/numbers.h"
#include "tests/emulator/machine/report.h"
#include "tests/emulator/machine/settings.h"

namespace emulator {

constexpr size_t CHUNK_BYTES = 256 << 10;

/* A member is zeros until its process arrives, and only that process writes it. */
struct clique::member {
    std::atomic<int> process;
    std::atomic<int64_t> meetings; /* The process has arrived at this many barriers. */
    std::atomic<bool> has_left;
    int device, rank_count;
    collective_args asked;
    alignas(8) char chunk[CHUNK_BYTES];
};

const char *name_of(pattern kind) {
    return kind == pattern::all_reduce ? "all_reduce" : kind == pattern::reduce ? "reduce" : "broadcast";
}

size_t bytes_of(ncclDataType_t type) {
    if (type == ncclUint8) return 1;
    if (type == ncclBfloat16) return 2;
    if (type == ncclFloat32 || type == ncclInt32) return 4;
    return type == ncclFloat64 || type == ncclInt64 ? 8 : 0;
}

static auto end_of_patience() {
    return std::chrono::steady_clock::now() + std::chrono::seconds(chosen().patience_seconds);
}

bool clique::await_abort() const {
    for (auto deadline = end_of_patience(); !is_aborted && std::chrono::steady_clock::now() < deadline;)
        usleep(1000);
    return is_aborted;
}

bool clique::meet() {
    auto deadline = end_of_patience();
    int64_t meeting = ++members[self].meetings;
    for (int rank = 0; rank < count; rank++) {
        const member &other = members[rank];
        for (int pause = 20; other.meetings < meeting; pause = std::min(2 * pause, 1000)) {
            bool is_gone = other.has_left || (other.process && kill(other.process, 0) && errno == ESRCH);
            bool is_late = is_aborted || std::chrono::steady_clock::now() > deadline;
            if ((is_gone || is_late) && other.meetings < meeting) {
                trouble =
                    format("rank %d waits for rank %d, which %s", self, rank, is_gone ? "has left" : "never comes");
                return false;
            }
            usleep(pause);
        }
    }
    return true;
}

ncclResult_t clique::join(const char *name, int rank_count, int rank, int device) {
    count = rank_count;
    self = rank;
    int file = shm_open(name, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (file < 0 || ftruncate(file, MAX_RANKS * sizeof(member)))
        fail("NCCL: cannot open %s: %s", name, strerror(errno));
    void *view = mmap(nullptr, MAX_RANKS * sizeof(member), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (view == MAP_FAILED) fail("NCCL: cannot map %s: %s", name, strerror(errno));
    close(file);
    members = static_cast<member *>(view);

    bool is_taken = members[self].process.exchange(getpid());
    members[self].device = device;
    members[self].rank_count = rank_count;
    bool all_came = !is_taken && meet();
    shm_unlink(name);
    if (is_taken) trouble = format("two processes are rank %d", self);
    if (!all_came) return is_taken ? ncclInvalidUsage : ncclRemoteError;

    for (int i = 0; i < count; i++)
        for (int j = 0; j < i; j++)
            if (members[i].rank_count != members[j].rank_count)
                trouble = format("ranks %d and %d disagree on the number of ranks", j, i);
            else if (members[i].device == members[j].device)
                trouble =
                    format("Duplicate GPU detected: ranks %d and %d are both on device %d", j, i, members[i].device);
    return trouble.empty() ? ncclSuccess : ncclInvalidUsage;
}

void clique::leave() {
    members[self].has_left = true;
    munmap(members, MAX_RANKS * sizeof(member));
    members = nullptr;
}

bool clique::is_awaited() const {
    return std::any_of(members, members + count, [&](const member &m) { return m.meetings > members[self].meetings; });
}

static std::string described(const collective_args &what) {
    return format("%s with count %zu, type %d, operation %d and root %d, in a group of %zu", name_of(what.kind),
                  what.count, what.type, what.operation, what.root, what.group_size);
}

void clique::check_agreement() const {
    std::string mine = described(members[self].asked);
    for (int rank = 0; rank < count; rank++)
        if (std::string theirs = described(members[rank].asked); theirs != mine)
            fail("NCCL: mismatched collectives: rank %d has %s, and rank %d has %s", self, mine.c_str(), rank,
                 theirs.c_str());
}

template <class T> static void combine_as(void *into, const void *from, size_t bytes, ncclRedOp_t operation) {
    T *a = static_cast<T *>(into);
    const T *b = static_cast<const T *>(from);
    for (size_t i = 0; i < bytes / sizeof(T); i++)
        a[i] = operation == ncclSum ? a[i] + b[i] : operation == ncclMax ? std::max(a[i], b[i]) : std::min(a[i], b[i]);
}

/* Each partial result is rounded to the nearest, as on a ring. */
static void combine_bf16(void *into, const void *from, size_t bytes, ncclRedOp_t operation) {
    auto *a = static_cast<uint16_t *>(into);
    const auto *b = static_cast<const uint16_t *>(from);
    for (size_t i = 0; i < bytes / sizeof *a; i++) {
        float result = widen_bf16(a[i]), term = widen_bf16(b[i]);
        combine_as<float>(&result, &term, sizeof result, operation);
        uint32_t bits = bits_of(result);
        a[i] = (uint16_t)(result != result ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
    }
}

bool clique::run(const collective_args &what) {
    auto *combine = what.type == ncclFloat32    ? combine_as<float>
                    : what.type == ncclBfloat16 ? combine_bf16
                    : what.type == ncclFloat64  ? combine_as<double>
                    : what.type == ncclUint8    ? combine_as<uint8_t>
                    : what.type == ncclInt32    ? combine_as<int32_t>
                                                : combine_as<int64_t>;
    if (!trouble.empty()) return false;
    members[self].asked = what;
    size_t total = what.count * bytes_of(what.type);
    for (size_t done = 0; done < total; done += CHUNK_BYTES) {
        size_t bytes = std::min(CHUNK_BYTES, total - done);
        if (what.from) memcpy(members[self].chunk, static_cast<const char *>(what.from) + done, bytes);
        if (!meet()) return false;
        check_agreement();
        if (what.to) {
            char *to = static_cast<char *>(what.to) + done;
            memcpy(to, members[what.kind == pattern::broadcast ? what.root : 0].chunk, bytes);
            for (int rank = 1; rank < count && what.kind != pattern::broadcast; rank++)
                combine(to, members[rank].chunk, bytes, what.operation);
        }
        if (!meet()) return false;
    }
    return true;
}

} // namespace emulator
