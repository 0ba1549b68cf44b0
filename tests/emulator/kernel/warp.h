/* This file emulates barriers, shuffles and votes. */
#pragma once

#include <stdint.h>
#include <string.h>

#pragma GCC visibility push(hidden)

namespace emulator {

/* As a default argument, this is the caller's line. */
struct source_line {
    const char *file;
    int line;

    static source_line here(const char *file = __builtin_FILE(), int line = __builtin_LINE()) {
        return {file, line};
    }
};

enum class shuffle_mode { index, up, down, butterfly };

void meet_block(source_line where);
void meet_lanes(unsigned mask, source_line where);
unsigned vote(unsigned mask, bool yes, source_line where);
uint64_t shuffle_bits(shuffle_mode mode, unsigned mask, uint64_t bits, unsigned argument, int width, source_line where);

template <class T>
static inline T shuffle(shuffle_mode mode, unsigned mask, T value, unsigned argument, int width, source_line where) {
    uint64_t bits = 0;
    static_assert(sizeof value <= sizeof bits);
    memcpy(&bits, &value, sizeof value);
    bits = shuffle_bits(mode, mask, bits, argument, width, where);
    memcpy(static_cast<void *>(&value), &bits, sizeof value);
    return value;
}

} // namespace emulator

#pragma GCC visibility pop

#define EMULATOR_CALLER emulator::source_line where = emulator::source_line::here()

static inline void __syncthreads(EMULATOR_CALLER) {
    emulator::meet_block(where);
}

static inline void __syncwarp(unsigned mask = 0xffffffff, EMULATOR_CALLER) {
    emulator::meet_lanes(mask, where);
}

template <class T> static inline T __shfl_sync(unsigned mask, T value, int lane, int width = 32, EMULATOR_CALLER) {
    return emulator::shuffle(emulator::shuffle_mode::index, mask, value, lane, width, where);
}

template <class T>
static inline T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = 32, EMULATOR_CALLER) {
    return emulator::shuffle(emulator::shuffle_mode::up, mask, value, delta, width, where);
}

template <class T>
static inline T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = 32, EMULATOR_CALLER) {
    return emulator::shuffle(emulator::shuffle_mode::down, mask, value, delta, width, where);
}

template <class T>
static inline T __shfl_xor_sync(unsigned mask, T value, int lane_bits, int width = 32, EMULATOR_CALLER) {
    return emulator::shuffle(emulator::shuffle_mode::butterfly, mask, value, lane_bits, width, where);
}

static inline unsigned __ballot_sync(unsigned mask, int predicate, EMULATOR_CALLER) {
    return emulator::vote(mask, predicate, where);
}

static inline int __any_sync(unsigned mask, int predicate, EMULATOR_CALLER) {
    return emulator::vote(mask, predicate, where) != 0;
}

static inline int __all_sync(unsigned mask, int predicate, EMULATOR_CALLER) {
    return emulator::vote(mask, predicate, where) == mask;
}
