#include "tests/emulator/kernel/races.h"

#include <algorithm>
#include <unordered_map>

#include "tests/emulator/machine/report.h"

namespace emulator {

struct page_table {
    std::unordered_map<const char *, page *> used;
    std::vector<page *> spare;
};

page *recent_pages[256];

page &page_at(const char *address, region owner, bool shared) {
    page_table &table = lasting<page_table>();
    char *begin = const_cast<char *>(address) - (uintptr_t)address % PAGE_BYTES;
    page *&found = table.used[begin];
    if (!found) {
        if (table.spare.empty()) table.spare.push_back(new page);
        found = table.spare.back();
        table.spare.pop_back();
        found->begin = begin;
        found->shared = shared;
        std::fill_n(found->cells, PAGE_CELLS, cell{});
    }
    char *low = std::max(begin, owner.begin), *high = std::min(begin + PAGE_BYTES, owner.begin + owner.bytes);
    found->valid = {low, (size_t)(high - low)};
    return *(recent_page(address) = found);
}

static bool was_changed_by_its_reader(const page &p, size_t index) {
    return p.cells[index].read && !same_bytes<CELL_BYTES>(p.seen + index, p.begin + index * CELL_BYTES);
}

static void check_order(const page &p, size_t index, bool write, uint32_t earlier_timeslice,
                        const char *earlier_access) {
    if (!is_unordered(earlier_timeslice, p.shared)) return;
    const char *rival = earlier_timeslice <= progress.block_began  ? "another block"
                        : earlier_timeslice <= progress.warp_began ? "another warp, with no __syncthreads since,"
                                                                   : "another lane, with no __syncwarp since,";
    fail_in_kernel(format("race in %s memory: it %s %p, which %s has %s", p.shared ? "shared" : "global",
                          write ? "writes" : "reads", p.begin + index * CELL_BYTES, rival, earlier_access));
}

void note_cells(page &p, const char *address, size_t bytes, bool write) {
    size_t first = (size_t)(address - p.begin) / CELL_BYTES;
    for (size_t i = first; i < first + bytes / CELL_BYTES; i++) {
        cell &c = p.cells[i];
        if (was_changed_by_its_reader(p, i)) c = {c.read, 0};
        check_order(p, i, write, c.written, "written");
        if (write) {
            check_order(p, i, write, c.read, "read");
            c = {progress.timeslice, 0};
        } else if (!is_unordered(c.read, p.shared)) {
            c.read = progress.timeslice;
            __builtin_memcpy(p.seen + i, p.begin + i * CELL_BYTES, CELL_BYTES);
        }
    }
}

static void add_page(footprint &touched, const page &p) {
    auto ranges_of = [&](size_t i) -> byte_ranges * {
        if (p.cells[i].written || was_changed_by_its_reader(p, i)) return &touched.written;
        return p.cells[i].read ? &touched.read : nullptr;
    };
    for (size_t first = 0, end; first < PAGE_CELLS; first = end) {
        byte_ranges *ranges = ranges_of(first);
        for (end = first + 1; end < PAGE_CELLS && ranges_of(end) == ranges;)
            end++;
        if (ranges) ranges->add(p.begin + first * CELL_BYTES, (end - first) * CELL_BYTES);
    }
}

void forget_pages(footprint *touched) {
    page_table &table = lasting<page_table>();
    for (const auto &entry : table.used) {
        if (touched && !entry.second->shared) add_page(*touched, *entry.second);
        table.spare.push_back(entry.second);
    }
    table.used.clear();
    std::fill(std::begin(recent_pages), std::end(recent_pages), nullptr);
}

} // namespace emulator
