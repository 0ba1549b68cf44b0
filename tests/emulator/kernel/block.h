/* The scheduler runs the threads of one block. Each warp runs as far as it can before the next starts, and so does each
 * lane.
 *
 * It is a fault if some threads skip a barrier or exit before it, or if the lanes of a warp operation have exited,
 * differ or never come. */
#pragma once

#include <cstdint>
#include <string>

#include "tests/emulator/kernel/launch.h"
#include "tests/emulator/kernel/symbols.h"
#include "tests/emulator/kernel/warp.h"

#pragma GCC visibility push(hidden)

namespace emulator {

constexpr unsigned MAX_THREADS = 1024;
constexpr int LANES = 32;
constexpr unsigned WHOLE_WARP = 0xffffffff;

/* A timeslice is one thread's run from one __syncwarp or __syncthreads to the next. Timeslices are numbered through a
 * launch, in rounds of LANES for each warp, and 0 means never. */
struct block_progress {
    int thread;
    uint32_t timeslice;
    /* These are the last timeslices before each of those events. */
    uint32_t block_began, last_barrier, warp_began, round_began;
};

extern block_progress progress;

/* After this call, all that the running warp has done is ordered before all that it does next. */
void begin_round();

void run_block(const kernel_facts &kernel, const kernel_call &call);

/* This fails with a message that names the kernel, the block and the running thread. */
[[noreturn]] void fail_in_kernel(const std::string &what);

struct warp_operation {
    const char *name;
    bool aligned; /* All lanes must come from the same source line. */
    /* This is called once, when the last lane in `mask` has arrived, with the operands of each lane. */
    void (*complete)(void *const (&operands)[LANES], unsigned mask);
};

void meet_warp(const warp_operation &operation, unsigned mask, void *operands, source_line where);

} // namespace emulator

#pragma GCC visibility pop
