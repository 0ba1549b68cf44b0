/* A clique is the processes of one communicator, which meet in a segment of shared memory. They sleep while they
 * wait. */
#pragma once

#include <nccl.h>

#include <atomic>
#include <cstdint>
#include <string>

namespace emulator {

enum class pattern { all_reduce, reduce, broadcast };

struct collective_args {
    pattern kind;
    const void *from; /* This is null on a rank that sends nothing. */
    void *to;         /* This is null on a rank that receives nothing. */
    size_t count;
    ncclDataType_t type;
    ncclRedOp_t operation;
    int root;
    size_t group_size = 1;
};

const char *name_of(pattern kind);
/* The result is 0 for a type that is not emulated. */
size_t bytes_of(ncclDataType_t type);

class clique {
  public:
    static constexpr int MAX_RANKS = 16;

    /* This returns once all ranks have joined. On an error, `problem` says why. */
    ncclResult_t join(const char *name, int rank_count, int rank, int device);
    void leave();

    /* This returns false, and sets `problem`, if another rank has left. */
    bool run(const collective_args &what);
    bool is_awaited() const;

    /* Any thread may call this, to make `run` fail. */
    void abort() {
        is_aborted = true;
    }

    /* This returns false if the patience runs out first. */
    bool await_abort() const;

    int size() const {
        return count;
    }

    int rank() const {
        return self;
    }

    /* This is empty while all is well. */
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
