/* The build includes this before every .cu file. It supplies what nvcc and kernels/cuda/intrinsics.cuh would. */
#pragma once
#pragma GCC system_header /* As in nvcc's own headers, reserved names then draw no warning. */

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "tests/emulator/kernel/arithmetic.h"
#include "tests/emulator/kernel/atomics.h"
#include "tests/emulator/kernel/launch.h"
#include "tests/emulator/kernel/ptx.h"
#include "tests/emulator/kernel/warp.h"

/* Both leave a mark in the binary, where kernel/symbols.cpp finds it: a tag in the variable's name, and as many no-ops
 * before the function as it may have threads. */
#undef __shared__
#ifdef __clang_analyzer__
#define __shared__ static
#define __launch_bounds__(...)
#else
#define __shared__ static __attribute__((abi_tag("shared")))
#define __launch_bounds__(...)                                                                                         \
    __attribute__((patchable_function_entry(emulator::thread_bound(__VA_ARGS__), emulator::thread_bound(__VA_ARGS__))))
#endif

namespace emulator {

constexpr int thread_bound(int threads, int /* blocks */ = 0) {
    return threads;
}

} // namespace emulator
