#include "tests/emulator/machine/footprint.h"

#include <algorithm>

namespace emulator {

void byte_ranges::add(const void *begin, size_t bytes, size_t rows, size_t pitch) {
    if (pitch == bytes) bytes *= std::exchange(rows, 1);
    for (size_t row = 0; row < rows && bytes; row++) {
        const char *from = static_cast<const char *>(begin) + row * pitch;
        if (!ranges.empty() && ranges.back().second == from)
            ranges.back().second += bytes;
        else
            ranges.emplace_back(from, from + bytes);
        sorted = false;
    }
}

size_t byte_ranges::total() const {
    size_t bytes = 0;
    for (const auto &range : ranges)
        bytes += (size_t)(range.second - range.first);
    return bytes;
}

void byte_ranges::sort() {
    if (!sorted) std::sort(ranges.begin(), ranges.end());
    sorted = true;
}

const char *byte_ranges::common_byte(byte_ranges &other) {
    sort();
    other.sort();
    auto mine = ranges.begin(), theirs = other.ranges.begin();
    while (mine != ranges.end() && theirs != other.ranges.end())
        if (mine->second <= theirs->first)
            ++mine;
        else if (theirs->second <= mine->first)
            ++theirs;
        else
            return std::max(mine->first, theirs->first);
    return nullptr;
}

const char *footprint::conflict(footprint &other) {
    if (const char *byte = written.common_byte(other.written)) return byte;
    if (const char *byte = written.common_byte(other.read)) return byte;
    return read.common_byte(other.written);
}

} // namespace emulator
