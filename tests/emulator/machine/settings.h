/* The settings come from the LMSUITE_EMULATE_* variables, which docs/emulator.md lists. */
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
