/* A race within a launch means that two threads use the same two bytes, one of them writes, and nothing orders them.
 * __syncthreads orders a block and __syncwarp a warp. Shuffles and votes do not, and nothing orders two blocks.
 *
 * The check misses races on single bytes, through atomics, and on a shared variable at a constant index, which the
 * compiler does not report. It sees a device function's shared variables only if that function is inlined. A missed
 * race that changes the result still shows in one of the two thread orders. */
#pragma once

#include "tests/emulator/kernel/block.h"
#include "tests/emulator/machine/footprint.h"

#pragma GCC visibility push(hidden)

namespace emulator {

constexpr size_t CELL_BYTES = 2, PAGE_BYTES = 1024, PAGE_CELLS = PAGE_BYTES / CELL_BYTES;

/* A cell has the timeslices of the last write and of one read since then, which is the first of several unordered
 * reads. 0 means never. */
struct cell {
    uint32_t written, read;
};

/* The compiler announces `x += y` as a read only, so a page keeps the values that its readers saw. If one has changed
 * by the next access, its reader was also a writer. */
struct page {
    const char *begin;
    region valid; /* This is the page's part of the allocation or variable that was used last. */
    bool shared;
    cell cells[PAGE_CELLS];
    uint16_t seen[PAGE_CELLS];
};

/* This avoids memcmp, which the sanitizer intercepts. */
template <size_t BYTES> inline bool same_bytes(const void *a, const void *b) {
    uint64_t left[2] = {}, right[2] = {};
    static_assert(BYTES <= sizeof left);
    __builtin_memcpy(left, a, BYTES);
    __builtin_memcpy(right, b, BYTES);
    return left[0] == right[0] && left[1] == right[1];
}

/* This returns this launch's page for the address, which lies in `owner`. */
page &page_at(const char *address, region owner, bool shared);
/* This runs after a launch. `touched`, unless null, gets the accesses to global memory. */
void forget_pages(footprint *touched);

extern page *recent_pages[256];

inline page *&recent_page(const char *address) {
    constexpr uint64_t SCATTER = 0x9e3779b97f4a7c15;
    return recent_pages[(uintptr_t)address / PAGE_BYTES * SCATTER >> 56];
}

/* Shared memory is new in each block, so there an access by an earlier block does not count. */
inline bool is_unordered(uint32_t timeslice, bool shared) {
    if (timeslice <= progress.block_began) return timeslice && !shared;
    if (timeslice <= progress.last_barrier) return false;
    return timeslice <= progress.warp_began || (timeslice > progress.round_began && timeslice != progress.timeslice);
}

/* This runs just before the running thread makes an access within the page. */
void note_cells(page &p, const char *address, size_t bytes, bool write);

/* This is note_cells with a fast path for cells that have one history and no race. */
template <size_t BYTES, bool WRITE>
__attribute__((always_inline)) inline void note_access(page &p, const char *address) {
    constexpr size_t COUNT = BYTES / CELL_BYTES;
    if (COUNT == 0 || (uintptr_t)address % CELL_BYTES) return;
    size_t index = (size_t)(address - p.begin) / CELL_BYTES;
    cell *cells = p.cells + index, first = cells[0];
    bool is_plain = !first.read || same_bytes<BYTES>(p.seen + index, address);
    for (size_t i = 1; i < COUNT; i++)
        is_plain &= same_bytes<sizeof(cell)>(cells + i, cells);
    bool has_rival = is_unordered(first.read, p.shared);
    if (!is_plain || is_unordered(first.written, p.shared) || (WRITE && has_rival)) {
        note_cells(p, address, BYTES, WRITE);
    } else if (!has_rival) {
        cell now = WRITE ? cell{progress.timeslice, 0} : cell{first.written, progress.timeslice};
        for (size_t i = 0; i < COUNT; i++)
            __builtin_memcpy(cells + i, &now, sizeof now);
        if (!WRITE) __builtin_memcpy(p.seen + index, address, BYTES);
    }
}

} // namespace emulator

#pragma GCC visibility pop
