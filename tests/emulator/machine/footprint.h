/* A footprint is the bytes that one piece of work reads and writes. */
#pragma once

#include <cstddef>
#include <utility>
#include <vector>

namespace emulator {

class byte_ranges {
  public:
    /* This adds `rows` runs of `bytes`, which are `pitch` apart. */
    void add(const void *begin, size_t bytes, size_t rows = 1, size_t pitch = 0);
    /* Bytes that were added twice count twice. */
    size_t total() const;
    /* This returns a byte that both hold, or null. */
    const char *common_byte(byte_ranges &other);

  private:
    void sort();

    std::vector<std::pair<const char *, const char *>> ranges;
    bool sorted = true;
};

struct footprint {
    byte_ranges read, written;

    /* This returns a byte that one writes and the other reads or writes, or null. */
    const char *conflict(footprint &other);
};

} // namespace emulator
