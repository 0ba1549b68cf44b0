#include "tests/emulator/kernel/fiber.h"

#include <sys/mman.h>
#include <unistd.h>

#include "tests/emulator/machine/report.h"

namespace emulator {

char *fiber_stacks;

/* The lowest page is a guard. The tops are staggered, so that they do not all share a few cache sets. */
static char *stack_top(int index) {
    constexpr size_t STAGGER = 320;
    if (!fiber_stacks) {
        void *all =
            mmap(nullptr, MAX_FIBERS * STACK_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (all == MAP_FAILED) fail("no memory for the threads' stacks");
        fiber_stacks = static_cast<char *>(all);
    }
    char *stack = fiber_stacks + index * STACK_BYTES;
    if (mprotect(stack + getpagesize(), STACK_BYTES - getpagesize(), PROT_READ | PROT_WRITE))
        fail("no memory for a thread's stack");
    return stack + STACK_BYTES - index % 64 * STAGGER;
}

#ifdef EMULATOR_UCONTEXT

void prepare_fiber(fiber &which, int index, void (*entry)()) {
    char *top = stack_top(index), *bottom = fiber_stacks + index * STACK_BYTES + getpagesize();
    getcontext(&which.context);
    which.context.uc_stack = {bottom, 0, (size_t)(top - bottom)};
    which.context.uc_link = nullptr;
    makecontext(&which.context, entry, 0);
    which.context.uc_stack = {}; /* AddressSanitizer would otherwise clear the red zones at every switch. */
}

/* This avoids swapcontext, which AddressSanitizer warns of. */
void switch_fiber(fiber &from, fiber &to) {
    volatile bool resumed = false;
    getcontext(&from.context);
    if (resumed) return;
    resumed = true;
    setcontext(&to.context);
}

#else

/* A fiber at rest has the registers that a callee must keep on its stack, under the address at which it goes on. */
constexpr int KEPT_REGISTERS = 6;

void prepare_fiber(fiber &which, int index, void (*entry)()) {
    void **top = reinterpret_cast<void **>(stack_top(index));
    top[-1] = nullptr; /* `entry` would return to this address, which ends a stack trace. */
    top[-2] = reinterpret_cast<void *>(entry);
    which.stack_pointer = top - 2 - KEPT_REGISTERS;
}

__attribute__((naked, noinline)) void switch_fiber(fiber & /* from: rdi */, fiber & /* to: rsi */) {
    asm(".irp register, rbx, rbp, r12, r13, r14, r15\n"
        "pushq %\\register\n"
        ".endr\n"
        "movq %rsp, (%rdi)\n"
        "movq (%rsi), %rsp\n"
        ".irp register, r15, r14, r13, r12, rbp, rbx\n"
        "popq %\\register\n"
        ".endr\n"
        "ret");
}

#endif

} // namespace emulator
