/* The processes of one communicator, which meet in a segment of shared memory. Waits sleep. */
#pragma once

#include <nccl.h>

#include <atomic>
#include <cstdint>
#include <string>

namespace emulator {

enum class pattern { all_reduce, reduce, broadcast };

struct transfer {
    pattern kind;
    const void *from; /* null on a rank that gives nothing */
    void *to;         /* null on one that gets nothing */
    size_t count;
    ncclDataType_t type;
    ncclRedOp_t operation;
    int root;
    size_t group_size = 1;
};

const char *name_of(pattern kind);
/* 0 for a type that is not emulated. */
size_t bytes_of(ncclDataType_t type);

class clique {
  public:
    static constexpr int MAX_RANKS = 16;

    /* Returns once all have come. On an error, `problem` says why. */
    ncclResult_t join(const char *name, int rank_count, int rank, int device);
    void leave();

    /* False, with `problem` set, if another rank has left. */
    bool run(const transfer &what);
    bool is_awaited() const;

    /* From any thread: makes `run` fail. */
    void abort() {
        is_aborted = true;
    }

    /* False if the patience runs out first. */
    bool await_abort() const;

    int size() const {
        return count;
    }

    int rank() const {
        return self;
    }

    /* Empty while all is well. */
    const std::string &problem() const {
        return trouble;
    }

  private:
    struct member;

    bool meet();
    void check_agreement() const;

    std::string trouble;
    std::atomic<bool> is_aborted = false;
    member *members = nullptr;
    int count = 0, self = 0;
};

} // namespace emulator
