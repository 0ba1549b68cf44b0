#include "tests/emulator/kernel/warp.h"

#include "tests/emulator/kernel/block.h"
#include "tests/emulator/machine/report.h"

namespace emulator {

namespace {

struct lane_operands {
    uint64_t given, taken;
    int source;
};

} // namespace

static lane_operands &operands_of(void *operands) {
    return *static_cast<lane_operands *>(operands);
}

static void complete_shuffle(void *const (&operands)[LANES], unsigned mask) {
    for (unsigned rest = mask; rest; rest &= rest - 1) {
        lane_operands &lane = operands_of(operands[__builtin_ctz(rest)]);
        lane.taken = operands_of(operands[lane.source]).given;
    }
}

static void complete_vote(void *const (&operands)[LANES], unsigned mask) {
    uint64_t ballot = 0;
    for (unsigned rest = mask; rest; rest &= rest - 1)
        ballot |= operands_of(operands[__builtin_ctz(rest)]).given << __builtin_ctz(rest);
    for (unsigned rest = mask; rest; rest &= rest - 1)
        operands_of(operands[__builtin_ctz(rest)]).taken = ballot;
}

/* As in shfl.sync, five bits of the argument count, and a lane whose source is out of range keeps its own value. */
static int source_lane(shuffle_mode mode, int lane, int argument, int width) {
    int first = lane & ~(width - 1), last = first + width - 1;
    switch (mode) {
    case shuffle_mode::index: return first + (argument & (width - 1));
    case shuffle_mode::up: return lane - argument >= first ? lane - argument : lane;
    case shuffle_mode::down: return lane + argument <= last ? lane + argument : lane;
    default: return (lane ^ argument) <= last ? lane ^ argument : lane;
    }
}

uint64_t shuffle_bits(shuffle_mode mode, unsigned mask, uint64_t bits, unsigned argument, int width,
                      source_line where) {
    static const warp_operation shuffles[] = {{"__shfl_sync", false, complete_shuffle},
                                              {"__shfl_up_sync", false, complete_shuffle},
                                              {"__shfl_down_sync", false, complete_shuffle},
                                              {"__shfl_xor_sync", false, complete_shuffle}};
    const warp_operation &operation = shuffles[(int)mode];
    if (width < 1 || width > LANES || (width & (width - 1)))
        fail_in_kernel(format("%s with a width of %d", operation.name, width));
    lane_operands mine = {bits, 0, source_lane(mode, progress.thread % LANES, (int)(argument % LANES), width)};
    if (!(mask >> mine.source & 1))
        fail_in_kernel(format("%s reads lane %d, which is outside mask 0x%08x", operation.name, mine.source, mask));
    meet_warp(operation, mask, &mine, where);
    return mine.taken;
}

unsigned vote(unsigned mask, bool yes, source_line where) {
    static const warp_operation operation = {"a vote", false, complete_vote};
    lane_operands mine = {yes, 0, 0};
    meet_warp(operation, mask, &mine, where);
    return (unsigned)mine.taken;
}

void meet_lanes(unsigned mask, source_line where) {
    static const warp_operation operation = {"__syncwarp", false,
                                             [](void *const(&)[LANES], unsigned) { begin_round(); }};
    meet_warp(operation, mask, nullptr, where);
}

} // namespace emulator
