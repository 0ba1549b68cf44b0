/* The binary's own symbol table gives these facts about a kernel, from the marks that device_code.h leaves. */
#pragma once

#include <string>
#include <vector>

namespace emulator {

struct region {
    char *begin;
    size_t bytes;

    bool holds(const void *address, size_t count) const {
        size_t offset = (uintptr_t)address - (uintptr_t)begin;
        return offset < bytes && count <= bytes - offset;
    }
};

struct kernel_facts {
    std::string name;
    unsigned thread_bound;      /* This is 0 without __launch_bounds__. */
    size_t static_shared_bytes; /* This counts the variables in the kernel's own body. */
    std::vector<region> shared; /* These also include the variables of every inlined function. */
};

/* The result is null unless a function starts at this address. */
const kernel_facts *facts_of(const void *kernel);

/* The image runs from the first byte of this binary to its last. It holds constants, and __shared__ and __device__
 * variables. */
region own_image();

} // namespace emulator
