/* A fiber is a stack on which one emulated thread runs. */
#pragma once

#include <cstddef>
#include <cstdint>

#if !defined(__x86_64__) || defined(EMULATOR_PORTABLE_FIBERS)
#define EMULATOR_UCONTEXT
#include <ucontext.h>
#endif

#pragma GCC visibility push(hidden)

namespace emulator {

constexpr int MAX_FIBERS = 1024;
constexpr size_t STACK_BYTES = 256 << 10;

struct fiber {
#ifdef EMULATOR_UCONTEXT
    ucontext_t context;
#else
    void *stack_pointer;
#endif
};

/* When first switched to, `which` calls `entry` on stack number `index`. That must not return. */
void prepare_fiber(fiber &which, int index, void (*entry)());
void switch_fiber(fiber &from, fiber &to);

extern char *fiber_stacks;

inline bool is_on_a_fiber_stack(const void *address) {
    return (uintptr_t)address - (uintptr_t)fiber_stacks < MAX_FIBERS * STACK_BYTES && fiber_stacks;
}

} // namespace emulator

#pragma GCC visibility pop
