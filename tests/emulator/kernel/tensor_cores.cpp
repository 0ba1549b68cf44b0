/* This file emulates ldmatrix and mma.m16n8k16, after the PTX ISA. A lane is thread t = lane % 4 of group g = lane / 4,
 * and a register holds two neighbouring elements, the first in its low half. */
#include "tests/emulator/kernel/accesses.h"
#include "tests/emulator/kernel/block.h"
#include "tests/emulator/kernel/ptx.h"
#include "tests/emulator/machine/numbers.h"

namespace emulator {

namespace {

struct matrix_load {
    uint32_t *fragment;
    const uint16_t *row;
};

struct fragments {
    float *c;
    const uint32_t *a;
    uint32_t b[2];
};

} // namespace

/* Register i has elements 2t and 2t + 1 of row g of matrix i, or if transposed, of column g. */
template <bool TRANSPOSED> static void complete_load(void *const (&operands)[LANES], unsigned) {
    const uint16_t *rows[LANES];
    for (int lane = 0; lane < LANES; lane++)
        rows[lane] = static_cast<matrix_load *>(operands[lane])->row;
    for (int lane = 0; lane < LANES; lane++) {
        uint32_t *fragment = static_cast<matrix_load *>(operands[lane])->fragment;
        int group = lane / 4, pair = lane % 4 * 2;
        for (size_t i = 0; i < 4; i++) {
            const uint16_t *const *matrix = rows + 8 * i;
            uint32_t low = TRANSPOSED ? matrix[pair][group] : matrix[group][pair];
            uint32_t high = TRANSPOSED ? matrix[pair + 1][group] : matrix[group][pair + 1];
            fragment[i] = low | high << 16;
        }
    }
}

void load_four_matrices(uint32_t (&fragment)[4], const void *row, bool transposed, source_line where) {
    static const warp_operation plain = {"load_matrices", true, complete_load<false>};
    static const warp_operation transposing = {"load_matrices_transposed", true, complete_load<true>};
    const warp_operation &operation = transposed ? transposing : plain;
    check_shared_access(operation.name, row, 16, false);
    matrix_load mine = {fragment, static_cast<const uint16_t *>(row)};
    meet_warp(operation, WHOLE_WARP, &mine, where);
}

/* a0 has row g, in the columns from 2t. a1 is 8 rows down, a2 is 8 columns on, and a3 is both.
 * b0 has column g, in the rows from 2t. b1 is 8 rows down.
 * c0 and c1 have row g, in the columns from 2t. c2 and c3 are 8 rows down. */
EMULATOR_VECTORISED static void multiply(void *const (&operands)[LANES], bool is_bf16) {
    constexpr int A_COUNT = 16 * 16, B_COUNT = 16 * 8;
    uint16_t narrow[A_COUNT + B_COUNT]; /* a[16][16], then b[16][8] */
    for (int lane = 0; lane < LANES; lane++) {
        const fragments &f = *static_cast<fragments *>(operands[lane]);
        int group = lane / 4, pair = lane % 4 * 2;
        for (int i = 0; i < 4; i++)
            __builtin_memcpy(&narrow[(group + i % 2 * 8) * 16 + pair + i / 2 * 8], &f.a[i], sizeof f.a[i]);
        for (int i = 0; i < 4; i++)
            narrow[A_COUNT + (pair + i % 2 + i / 2 * 8) * 8 + group] = (uint16_t)(f.b[i / 2] >> i % 2 * 16);
    }
    float wide[A_COUNT + B_COUNT];
    for (int i = 0; i < A_COUNT + B_COUNT; i++)
        wide[i] = is_bf16 ? widen_bf16(narrow[i]) : widen_f16(narrow[i]);

    eight_floats b[16], result[16] = {};
    __builtin_memcpy(b, wide + A_COUNT, sizeof b);
    for (int row = 0; row < 16; row++)
        for (int k = 0; k < 16; k++)
            result[row] += wide[row * 16 + k] * b[k];
    for (int lane = 0; lane < LANES; lane++) {
        float *c = static_cast<fragments *>(operands[lane])->c;
        for (int i = 0; i < 4; i++)
            c[i] += result[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
    }
}

template <bool IS_BF16> static void complete_mma(void *const (&operands)[LANES], unsigned) {
    multiply(operands, IS_BF16);
}

void multiply_fragments(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, bool is_bf16,
                        source_line where) {
    static const warp_operation bf16 = {"multiply_add<__nv_bfloat16>", true, complete_mma<true>};
    static const warp_operation f16 = {"multiply_add<__half>", true, complete_mma<false>};
    fragments mine = {c, a, {b0, b1}};
    meet_warp(is_bf16 ? bf16 : f16, WHOLE_WARP, &mine, where);
}

} // namespace emulator
