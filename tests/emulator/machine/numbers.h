/* This file has fast conversions, and selects vector code for the processor at hand. */
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __x86_64__
#define EMULATOR_VECTORISED __attribute__((target_clones("avx2", "default")))
#else
#define EMULATOR_VECTORISED
#endif

namespace emulator {

using eight_floats = float __attribute__((vector_size(32), aligned(4)));

inline float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

inline uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

inline float widen_bf16(uint16_t bits) {
    return float_from_bits((uint32_t)bits << 16);
}

/* The multiplication moves the exponent's bias from 15 to 127, and is exact for subnormals too. */
inline float widen_f16(uint16_t bits) {
    uint32_t magnitude = (bits & 0x7fffu) << 13, sign = (bits & 0x8000u) << 16;
    bool finite = (bits & 0x7c00) != 0x7c00;
    return float_from_bits(sign | (finite ? bits_of(float_from_bits(magnitude) * 0x1p112f) : magnitude | 0x7f800000));
}

} // namespace emulator
