/* This file has those of CUDA's mathematical and integer functions that the C library lacks. */
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#include <type_traits>

namespace emulator {

template <class To, class From> static inline To same_bits(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

} // namespace emulator

template <class A, class B, class T = std::common_type_t<A, B>> static inline T min(A a, B b) {
    if constexpr (std::is_floating_point_v<T>)
        return fmin((T)a, (T)b);
    else
        return (T)a < (T)b ? (T)a : (T)b;
}

template <class A, class B, class T = std::common_type_t<A, B>> static inline T max(A a, B b) {
    if constexpr (std::is_floating_point_v<T>)
        return fmax((T)a, (T)b);
    else
        return (T)a > (T)b ? (T)a : (T)b;
}

static inline float rsqrtf(float x) {
    return 1 / sqrtf(x);
}

static inline double rsqrt(double x) {
    return 1 / sqrt(x);
}

static inline float cospif(float x) {
    return (float)cos(M_PI * x);
}

static inline float sinpif(float x) {
    return (float)sin(M_PI * x);
}

static inline void sincospif(float x, float *sine, float *cosine) {
    *sine = sinpif(x);
    *cosine = cospif(x);
}

/* As CUDA documents, the result is 0 for a finite x if 2^126 < |y| < 2^128. */
static inline float __fdividef(float x, float y) {
    return fabsf(y) > 0x1p126f ? x * 0 : x / y;
}

/* glibc declares these names, but does not export them. */
#define __expf(x) expf(x)
#define __logf(x) logf(x)
#define __log2f(x) log2f(x)
#define __sinf(x) sinf(x)
#define __cosf(x) cosf(x)

static inline float __frcp_rn(float x) {
    return 1 / x;
}

static inline float __fadd_rn(float x, float y) {
    return x + y;
}

static inline float __fmul_rn(float x, float y) {
    return x * y;
}

static inline unsigned __float_as_uint(float x) {
    return emulator::same_bits<unsigned>(x);
}

static inline float __uint_as_float(unsigned x) {
    return emulator::same_bits<float>(x);
}

static inline int __float_as_int(float x) {
    return emulator::same_bits<int>(x);
}

static inline float __int_as_float(int x) {
    return emulator::same_bits<float>(x);
}

static inline int __popc(unsigned x) {
    return __builtin_popcount(x);
}

static inline int __ffs(int x) {
    return __builtin_ffs(x);
}

static inline int __clz(int x) {
    return x ? __builtin_clz(x) : 32;
}

static inline unsigned __umulhi(unsigned x, unsigned y) {
    return (unsigned)((uint64_t)x * y >> 32);
}

static inline uint64_t __umul64hi(uint64_t x, uint64_t y) {
    return (uint64_t)((unsigned __int128)x * y >> 64);
}
