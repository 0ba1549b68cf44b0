/* This file emulates cp.async. The target is NaN from the start of a copy until the wait that covers it.
 *
 * A wrong alignment or address space is a fault, and so is a copy that is never waited for. A source size of 0
 * writes zeros, as the PTX ISA says. The back end assumes that any source address is then accepted, which is
 * unconfirmed; compute-sanitizer's memcheck would show a mistake. */
#include <array>
#include <vector>

#include "tests/emulator/kernel/accesses.h"
#include "tests/emulator/kernel/block.h"
#include "tests/emulator/kernel/ptx.h"
#include "tests/emulator/machine/report.h"

namespace emulator {

namespace {

struct pending_copy {
    void *shared;
    const void *global; /* This is null if the copy writes zeros. */
    int bytes;
    int64_t group;
};

struct copy_queue {
    std::vector<pending_copy> copies;
    int64_t committed;
};

} // namespace

static copy_queue &own_queue() {
    return lasting<std::array<copy_queue, MAX_THREADS>>()[progress.thread];
}

/* Nothing is read for zeros, so their source may lie anywhere, but it must still be aligned. */
void start_copy(void *shared, const void *global, int bytes, bool present) {
    if ((uintptr_t)global % bytes) fail_in_kernel(format("copy_async: the source %p is misaligned", global));
    if (present) check_global_read("copy_async", global, bytes);
    check_shared_access("copy_async", shared, bytes, true);
    memset(shared, 0xff, bytes);
    copy_queue &queue = own_queue();
    queue.copies.push_back({shared, present ? global : nullptr, bytes, queue.committed});
}

void land_copies(int pending_groups) {
    copy_queue &queue = own_queue();
    auto copy = queue.copies.begin();
    for (; copy != queue.copies.end() && copy->group < queue.committed - pending_groups; ++copy) {
        check_shared_access("copy_async", copy->shared, copy->bytes, true);
        if (copy->global)
            memcpy(copy->shared, copy->global, copy->bytes);
        else
            memset(copy->shared, 0, copy->bytes);
    }
    queue.copies.erase(queue.copies.begin(), copy);
}

/* A copy that nothing waits for could land in the shared memory of the next block. */
void check_that_copies_have_landed() {
    if (!own_queue().copies.empty()) fail_in_kernel("the thread exits with a copy_async that it never waited for");
}

} // namespace emulator

void commit_copies() {
    emulator::own_queue().committed++;
}
