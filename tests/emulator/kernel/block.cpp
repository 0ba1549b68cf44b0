#include "tests/emulator/kernel/block.h"

#include <sanitizer/common_interface_defs.h>

#include <cstring>

#include "tests/emulator/kernel/fiber.h"
#include "tests/emulator/kernel/ptx.h"
#include "tests/emulator/machine/report.h"
#include "tests/emulator/machine/settings.h"

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

namespace emulator {

block_progress progress;

namespace {

struct thread_state {
    fiber *runner; /* This is null until the thread starts, and again once it has exited. */
    uint3 index;
    const warp_operation *operation;
    unsigned mask;
    source_line where;
};

struct warp_state {
    unsigned present, ready, meeting, exited;
    void *operands[LANES];
};

} // namespace

static const kernel_facts *running_kernel;
static const kernel_call *running_call;
static bool reverse;
static thread_state threads[MAX_THREADS];
static warp_state warps[MAX_THREADS / LANES];
static unsigned ready_warps;
static int thread_count, at_barrier, exited;
static source_line barrier_line;

static fiber host, fibers[MAX_FIBERS], *idle_fibers[MAX_FIBERS];
static int fibers_made, idle_count;

static std::string location() {
    return format("%s, block (%u, %u, %u), thread (%u, %u, %u)", running_kernel->name.c_str(), blockIdx.x, blockIdx.y,
                  blockIdx.z, threadIdx.x, threadIdx.y, threadIdx.z);
}

void fail_in_kernel(const std::string &what) {
    fail("%s: %s", location().c_str(), what.c_str());
}

static void say_where_a_sanitizer_stopped() {
    if (running_kernel) say("stopped in " + location());
}

static std::string text_of(source_line where) {
    const char *slash = strrchr(where.file, '/');
    return format("%s:%d", slash ? slash + 1 : where.file, where.line);
}

static bool is_same(source_line a, source_line b) {
    return a.line == b.line && (a.file == b.file || !strcmp(a.file, b.file));
}

static int first_bit(unsigned bits) {
    return reverse ? 31 - __builtin_clz(bits) : __builtin_ctz(bits);
}

[[noreturn]] static void explain_deadlock() {
    for (int t = 0; t < thread_count; t++) {
        const warp_state &warp = warps[t / LANES];
        if (!(warp.meeting >> t % LANES & 1)) continue;
        unsigned gone = threads[t].mask & warp.exited;
        threadIdx = threads[t].index;
        fail_in_kernel(format("%s at %s names lanes 0x%08x, which %s", threads[t].operation->name,
                              text_of(threads[t].where).c_str(), gone ? gone : threads[t].mask & ~warp.meeting,
                              gone ? "have exited" : "never come to it"));
    }
    fail_in_kernel(format("divergent barrier: %d threads wait at %s, and %d have exited", at_barrier,
                          text_of(barrier_line).c_str(), exited));
}

void begin_round() {
    if (progress.round_began > UINT32_MAX - 2 * LANES) fail_in_kernel("the launch is too long for the emulator");
    progress.round_began += LANES;
}

static void serve_threads();

static fiber *idle_fiber() {
    if (idle_count) return idle_fibers[--idle_count];
    prepare_fiber(fibers[fibers_made], fibers_made, serve_threads);
    return &fibers[fibers_made++];
}

/* This switches to the next thread, or goes back to the host when all have exited. */
static void pass_on(fiber &from) {
    fiber *to = &host;
    if (ready_warps) {
        int w = first_bit(ready_warps), lane = first_bit(warps[w].ready);
        warps[w].ready &= ~(1u << lane);
        if (!warps[w].ready) ready_warps &= ~(1u << w);
        if (w != progress.thread / LANES) {
            begin_round();
            progress.warp_began = progress.round_began;
        }
        progress.thread = w * LANES + lane;
        progress.timeslice = progress.round_began + 1 + lane;
        thread_state &next = threads[progress.thread];
        threadIdx = next.index;
        if (!next.runner) next.runner = idle_fiber();
        to = next.runner;
    } else if (exited < thread_count) {
        explain_deadlock();
    }
    if (to != &from) switch_fiber(from, *to);
}

/* A fiber whose thread has exited is the first to be used again, so a kernel without barriers or warp operations never
 * switches. */
static void serve_threads() {
    for (;;) {
        running_call->run();
        check_that_copies_have_landed();
        fiber *self = std::exchange(threads[progress.thread].runner, nullptr);
        warps[progress.thread / LANES].exited |= 1u << progress.thread % LANES;
        exited++;
        idle_fibers[idle_count++] = self;
        pass_on(*self);
    }
}

static void make_all_ready() {
    for (int w = 0; w * LANES < thread_count; w++) {
        warps[w].ready = warps[w].present;
        ready_warps |= 1u << w;
    }
    at_barrier = 0;
    begin_round();
    progress.last_barrier = progress.round_began;
}

static void number_threads() {
    static dim3 numbered(0, 0, 0);
    if (numbered.x == blockDim.x && numbered.y == blockDim.y && numbered.z == blockDim.z) return;
    numbered = blockDim;
    thread_count = (int)(blockDim.x * blockDim.y * blockDim.z);
    for (unsigned t = 0; t < (unsigned)thread_count; t++)
        threads[t].index = {t % blockDim.x, t / blockDim.x % blockDim.y, t / blockDim.x / blockDim.y};
}

void run_block(const kernel_facts &kernel, const kernel_call &call) {
    if (!fibers_made) __sanitizer_set_death_callback(say_where_a_sanitizer_stopped);
    running_kernel = &kernel;
    running_call = &call;
    reverse = chosen().reverse;
    number_threads();
    for (int w = 0; w * LANES < thread_count; w++) {
        int lanes = thread_count - w * LANES;
        warps[w].present = lanes >= LANES ? WHOLE_WARP : (1u << lanes) - 1;
        warps[w].exited = 0;
    }
    exited = 0;
    make_all_ready();
    progress.block_began = progress.last_barrier;
    pass_on(host);
    running_kernel = nullptr;
}

static void check_agreement(const thread_state &self, const thread_state &other) {
    if (other.operation != self.operation || other.mask != self.mask ||
        (self.operation->aligned && !is_same(other.where, self.where)))
        fail_in_kernel(format("divergent warp: %s at %s with mask 0x%08x meets %s at %s with mask 0x%08x",
                              self.operation->name, text_of(self.where).c_str(), self.mask, other.operation->name,
                              text_of(other.where).c_str(), other.mask));
}

void meet_warp(const warp_operation &operation, unsigned mask, void *operands, source_line where) {
    int w = progress.thread / LANES, lane = progress.thread % LANES;
    warp_state &warp = warps[w];
    thread_state &self = threads[progress.thread];
    if (!(mask >> lane & 1) || (mask & ~warp.present))
        fail_in_kernel(format("%s at %s has mask 0x%08x, which %s", operation.name, text_of(where).c_str(), mask,
                              mask >> lane & 1 ? "names lanes that the block lacks" : "leaves out its own lane"));
    self.operation = &operation;
    self.mask = mask;
    self.where = where;
    warp.operands[lane] = operands;
    warp.meeting |= 1u << lane;
    if ((warp.meeting & mask) == mask) {
        for (unsigned rest = mask; rest; rest &= rest - 1)
            check_agreement(self, threads[w * LANES + __builtin_ctz(rest)]);
        operation.complete(warp.operands, mask);
        warp.meeting &= ~mask;
        warp.ready |= mask;
        ready_warps |= 1u << w;
    }
    pass_on(*self.runner);
}

void meet_block(source_line where) {
    if (at_barrier && !is_same(where, barrier_line))
        fail_in_kernel(format("divergent barrier: some threads wait at %s, and this one at %s",
                              text_of(barrier_line).c_str(), text_of(where).c_str()));
    barrier_line = where;
    if (++at_barrier == thread_count) make_all_ready();
    pass_on(*threads[progress.thread].runner);
}

} // namespace emulator
