/* These functions check where a kernel reads and writes. AddressSanitizer calls a function before each access, and the
 * linker sends those calls through here.
 *
 * They find overruns of allocations and of shared and local arrays, freed memory, misaligned vectors, and host
 * pointers in a kernel. */
#pragma once

#include "tests/emulator/kernel/symbols.h"
#include "tests/emulator/machine/footprint.h"

namespace emulator {

/* These two go around a launch. `touched`, unless null, gets the device memory that the launch used. */
void begin_accesses(const kernel_facts &kernel, size_t dynamic_shared_bytes, const void *arguments,
                    size_t argument_bytes);
void end_accesses(footprint *touched);

/* This runs before each block. */
void poison_shared_memory();

/* These check an instruction that has one address space, and whose address must be aligned to `bytes`. */
void check_shared_access(const char *instruction, const void *address, size_t bytes, bool write);
void check_global_read(const char *instruction, const void *address, size_t bytes);

} // namespace emulator
