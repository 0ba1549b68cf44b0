/* This allocator serves device and pinned memory. An address is never used twice, and device memory is mapped only
 * while work runs.
 *
 * New memory holds NaN. An allocation is aligned to 256 bytes and no more, and one of over 1 MiB takes whole pages
 * of 2 MiB. --plan assumes that page size, and that 256 MiB holds the kernels that load later; both are unconfirmed.
 * Memory that is untouched or only zeroed costs nothing, so a test can put rows 2^32 elements apart. */
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace emulator {

enum class space { pageable, pinned, device };

struct allocation {
    space kind;
    char *begin;
    size_t bytes;
};

/* New memory is full of 0xff bytes, which are NaN in every type, and is aligned to 256 bytes but not to 512. */
void *allocate(space kind, size_t bytes);
void release(const allocation &which);
/* An allocation of over half a page takes whole ones. */
size_t device_bytes_for(size_t bytes);
int64_t device_bytes_held();

/* This returns the live allocation that holds this byte, or null. */
const allocation *allocation_at(const void *address);
/* This says in which space the address lies, whether or not it is allocated. */
space space_of(const void *address);
/* This says whether one live allocation holds the whole range. */
bool is_allocated(const void *begin, size_t bytes);
/* This fails unless one live allocation of device memory holds the whole range. */
void require_device_memory(const std::string &what, const void *begin, size_t bytes);

/* This is memset, except that whole pages of a long range of 0 or 0xff cost nothing until they are touched. */
void fill(void *begin, int value, size_t bytes);

void set_device_memory_mapped(bool mapped);

} // namespace emulator
