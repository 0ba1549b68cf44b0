/* These functions emulate the inline PTX in kernels/cuda/intrinsics.cuh.
 *
 * They are written from the PTX ISA, and the fragment layouts of mma.m16n8k16 and ldmatrix follow CUTLASS's
 * mma_traits_sm80.hpp and copy_traits_sm75.hpp. A new function in intrinsics.cuh needs a twin here, and a case in
 * cases/instructions.cu. */
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <math.h>

#include <type_traits>

#include "tests/emulator/kernel/warp.h"

#pragma GCC visibility push(hidden)

namespace emulator {

void start_copy(void *shared, const void *global, int bytes, bool present);
void land_copies(int pending_groups);
void check_that_copies_have_landed();

void load_four_matrices(uint32_t (&fragment)[4], const void *row, bool transposed, source_line where);
void multiply_fragments(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, bool is_bf16,
                        source_line where);

} // namespace emulator

void commit_copies();

#pragma GCC visibility pop

static inline float fast_exp2(float x) {
    return x < -126 ? 0 : exp2f(x);
}

template <class T> static inline T __ldg(const T *address) {
    return *address;
}

template <int BYTES> static inline void copy_async(void *shared, const void *global, bool present) {
    static_assert(BYTES == 4 || BYTES == 8 || BYTES == 16);
    emulator::start_copy(shared, global, BYTES, present);
}

template <int PENDING> static inline void wait_for_copies() {
    static_assert(PENDING >= 0);
    emulator::land_copies(PENDING);
}

static inline void load_matrices(uint32_t (&fragment)[4], const void *row, EMULATOR_CALLER) {
    emulator::load_four_matrices(fragment, row, false, where);
}

static inline void load_matrices_transposed(uint32_t (&fragment)[4], const void *row, EMULATOR_CALLER) {
    emulator::load_four_matrices(fragment, row, true, where);
}

template <class T>
static inline void multiply_add(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, EMULATOR_CALLER) {
    static_assert(std::is_same_v<T, __nv_bfloat16> || std::is_same_v<T, __half>);
    emulator::multiply_fragments(c, a, b0, b1, std::is_same_v<T, __nv_bfloat16>, where);
}
