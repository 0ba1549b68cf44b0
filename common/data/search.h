#pragma once

#include <stdint.h>

/* The i with starts[i] <= value < starts[i + 1], given starts[0] <= value < starts[ranges] and starts in order. */
static inline int64_t lm_range_containing(const int64_t *starts, int64_t ranges, int64_t value) {
    int64_t low = 0, high = ranges;
    while (high - low > 1) {
        int64_t middle = low + (high - low) / 2;
        if (starts[middle] <= value)
            low = middle;
        else
            high = middle;
    }
    return low;
}
