#include "tests/emulator/kernel/accesses.h"

#include <algorithm>
#include <cstring>

#include "tests/emulator/kernel/fiber.h"
#include "tests/emulator/kernel/races.h"
#include "tests/emulator/machine/memory.h"
#include "tests/emulator/machine/report.h"
#include "tests/emulator/machine/settings.h"

namespace emulator {

constexpr size_t DYNAMIC_ALIGNMENT = 16, DYNAMIC_MARGIN = 1 << 20;

/* The block's dynamic shared memory lies in the middle, so that an overrun to either side is recognised. */
alignas(2 * DYNAMIC_ALIGNMENT) static char dynamic_space[2 * DYNAMIC_MARGIN];

static const kernel_facts *running;
static region dynamic, parameters;
static bool find_races;

void begin_accesses(const kernel_facts &kernel, size_t dynamic_shared_bytes, const void *arguments,
                    size_t argument_bytes) {
    running = &kernel;
    dynamic = {dynamic_space + DYNAMIC_MARGIN + DYNAMIC_ALIGNMENT, dynamic_shared_bytes};
    parameters = {(char *)arguments, argument_bytes};
    find_races = chosen().races;
    progress = {};
}

void end_accesses(footprint *touched) {
    forget_pages(touched);
}

void poison_shared_memory() {
    memset(dynamic.begin, 0xff, dynamic.bytes);
    for (const region &variable : running->shared)
        memset(variable.begin, 0xff, variable.bytes);
}

/* This returns the shared variable or the allocation that holds the whole access, or else an empty region. */
static region owner_of(const char *address, size_t bytes) {
    if (dynamic.holds(address, bytes)) return dynamic;
    for (const region &variable : running->shared)
        if (variable.holds(address, bytes)) return variable;
    if (!is_allocated(address, bytes)) return {};
    const allocation *found = allocation_at(address);
    return {found->begin, found->bytes};
}

static bool check_owned_access(const char *address, size_t bytes, bool write) {
    region owner = owner_of(address, bytes);
    if (!owner.bytes) return false;
    bool noted = find_races && ((uintptr_t)address | bytes) % CELL_BYTES == 0;
    for (const char *end = address + bytes, *stop; address < end; address = stop) {
        page &p = page_at(address, owner, space_of(address) == space::pageable);
        stop = std::min(end, p.begin + PAGE_BYTES);
        if (noted) note_cells(p, address, stop - address, write);
    }
    return true;
}

/* This returns the page of an access that is known to be in bounds, or null. */
static inline page *known_page(const char *address, size_t bytes) {
    page *p = recent_page(address);
    return p && p->valid.holds(address, bytes) ? p : nullptr;
}

/* What else lies in the image is a constant, or AddressSanitizer's to refuse. */
static void check_access(const char *address, size_t bytes, bool write) {
    if (parameters.holds(address, bytes) || check_owned_access(address, bytes, write)) return;
    bool overruns = region{dynamic_space, sizeof dynamic_space}.holds(address, 1);
    if (!overruns && own_image().holds(address, bytes)) return;
    std::string access = format("%s of %zu bytes at %p", write ? "a write" : "a read", bytes, address);
    if (overruns)
        fail_in_kernel(format("%s, offset %td, overruns the %zu bytes of dynamic shared memory", access.c_str(),
                              address - dynamic.begin, dynamic.bytes));
    fail_in_kernel(access + (space_of(address) == space::pageable ? " goes through a host pointer"
                                                                  : " is outside every live allocation"));
}

static inline void check_instruction(const char *instruction, const char *address, size_t bytes, bool write,
                                     bool shared) {
    if ((uintptr_t)address & (bytes - 1))
        fail_in_kernel(format("%s: %p is misaligned for %zu bytes", instruction, address, bytes));
    page *p = known_page(address, bytes);
    if (p ? p->shared != shared
          : (space_of(address) == space::pageable) != shared || !check_owned_access(address, bytes, write))
        fail_in_kernel(format("%s: %p is outside %s memory", instruction, address, shared ? "shared" : "global"));
    if (!p || !find_races) return;
    if (bytes != 16)
        note_cells(*p, address, bytes, write);
    else if (write)
        note_access<16, true>(*p, address);
    else
        note_access<16, false>(*p, address);
}

void check_shared_access(const char *instruction, const void *address, size_t bytes, bool write) {
    check_instruction(instruction, static_cast<const char *>(address), bytes, write, true);
}

void check_global_read(const char *instruction, const void *address, size_t bytes) {
    check_instruction(instruction, static_cast<const char *>(address), bytes, false, false);
}

/* Only a kernel runs on a fiber. Its local variables are left to AddressSanitizer. */
__attribute__((always_inline)) static inline bool is_a_kernels_access(const char *address) {
    return !is_on_a_fiber_stack(address) && is_on_a_fiber_stack(__builtin_frame_address(0));
}

template <size_t BYTES, bool WRITE, void SANITIZE(const char *)>
__attribute__((always_inline)) static inline void before_access(const char *address) {
    if (is_a_kernels_access(address)) {
        if (page *p = known_page(address, BYTES)) return find_races ? note_access<BYTES, WRITE>(*p, address) : void();
        check_access(address, BYTES, WRITE);
    }
    SANITIZE(address);
}

} // namespace emulator

void *dynamic_shared() {
    return emulator::dynamic.begin;
}

#define EMULATOR_WRAP(name, bytes, write)                                                                              \
    extern "C" void __real___asan_##name(const char *address);                                                         \
    extern "C" void __wrap___asan_##name(const char *address) {                                                        \
        emulator::before_access<bytes, write, __real___asan_##name>(address);                                          \
    }

#define EMULATOR_WRAP_ANY_SIZE(name, write)                                                                            \
    extern "C" void __real___asan_##name(const char *address, size_t bytes);                                           \
    extern "C" void __wrap___asan_##name(const char *address, size_t bytes) {                                          \
        if (emulator::is_a_kernels_access(address)) emulator::check_access(address, bytes, write);                     \
        __real___asan_##name(address, bytes);                                                                          \
    }

EMULATOR_WRAP(load1, 1, false)
EMULATOR_WRAP(load2, 2, false)
EMULATOR_WRAP(load4, 4, false)
EMULATOR_WRAP(load8, 8, false)
EMULATOR_WRAP(load16, 16, false)
EMULATOR_WRAP_ANY_SIZE(loadN, false)
EMULATOR_WRAP(store1, 1, true)
EMULATOR_WRAP(store2, 2, true)
EMULATOR_WRAP(store4, 4, true)
EMULATOR_WRAP(store8, 8, true)
EMULATOR_WRAP(store16, 16, true)
EMULATOR_WRAP_ANY_SIZE(storeN, true)
