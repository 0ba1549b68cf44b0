/* The settings come from variables named LMSUITE_EMULATE_<NAME>. Each line here gives the default first.
 *
 *   ORDER            forward, or reverse to run blocks, warps and lanes from the last to the first
 *   STREAMS          late, or early to run work as it is issued, so that a collective holds the host too
 *   SUMS             plain, or varied to make a matmul's order of sums depend on all that the heuristic was told
 *   RACES            find, or ignore, which is faster and leaves kernels out of both race checks
 *   DEVICES          8 GPUs, among which CUDA_VISIBLE_DEVICES picks by number
 *   CAPABILITY       8.6, or 7.5, 8.0, 8.9, 9.0, 10.0 or 12.0; it sets the limit on shared memory
 *   MULTIPROCESSORS  2
 *   MEMORY           40 GiB, given in bytes
 *   DRIVER           the toolkit's version, or another such as 12040; 0 is no driver
 *   FAILING_LAUNCH   none, or the launch, counted from 1, that gives a sticky illegal-address error
 *   FAILING_EIGH     none, or the eigendecomposition, counted from 1, that does not converge
 *   FAILING_RANK     all, or the rank that has those failures
 *   PATIENCE         300 seconds that a collective waits for a rank that is still alive
 *   ABORT            returns, or hangs, which ncclCommAbort then does
 *   OUTAGE           none; fabric, for no fabric manager; route or packets, which fail or hang NCCL's start-up
 *   TRACE            none, or a path; rank r writes PATH.r */
#pragma once

#include <cstdint>
#include <string>

namespace emulator {

enum class outage { none, fabric, route, packets };

struct settings {
    bool reverse, early, races, abort_hangs, varied_sums;
    outage missing;
    int devices, multiprocessors, major, minor, driver;
    int shared_bytes_limit; /* A block that opts in may have this much. */
    int64_t memory_bytes;
    int64_t failing_launch; /* This counts from 1, and is 0 if none fails on this rank. */
    int64_t failing_eigh;   /* This eigendecomposition, counted from 1, does not converge. */
    int64_t patience_seconds;
    std::string trace_path;
};

const settings &chosen();

} // namespace emulator
