/* These cases cover the emulation of the inline PTX. */
#include "tests/emulator/cases/cases.h"

struct copy_faults {
    bool no_commit, short_wait, no_wait, no_barrier, from_shared, to_global;
    int target_shift, source_shift;
};

/* This copies two groups of 256 numbers, of which the last four are absent. */
static __global__ void staged_kernel(float *to, const float *from, copy_faults faults) {
    float *stage = faults.to_global ? to : static_cast<float *>(dynamic_shared());
    int own = 4 * (int)threadIdx.x, other = 255 - own;
    copy_async<16>(stage + own + faults.target_shift, (faults.from_shared ? stage : from) + own, true);
    if (!faults.no_commit) commit_copies();
    copy_async<8>(stage + 256 + own, from + 256 + own + faults.source_shift, own < 252);
    for (int i = 258 + own; i < 260 + own; i++)
        copy_async<4>(stage + i, from + i, own < 252);
    commit_copies();
    if (!faults.short_wait) wait_for_copies<1>();
    if (faults.short_wait) wait_for_copies<2>();
    if (!faults.no_barrier) __syncthreads();
    to[other] = stage[other];
    if (!faults.no_wait) wait_for_copies<0>();
    __syncthreads();
    to[256 + other] = stage[256 + other];
}

static test_case async_copies("async_copies", [] {
    stream s;
    device_array<float> from(s, tabulate<float>(has_fault("source_overrun") ? 507 : 508, [](int i) { return i; }));
    device_array<float> to(512);
    s.launch(staged_kernel, 1, 64, (has_fault("target_overrun") ? 511 : 512) * sizeof(float), to.data, from.data,
             copy_faults{has_fault("no_commit"), has_fault("short_wait"), has_fault("no_wait"), has_fault("no_barrier"),
                         has_fault("from_shared"), has_fault("to_global"), 2 * has_fault("misaligned_target"),
                         has_fault("misaligned_source")});
    std::vector<float> got = to.read(s);
    for (int i = 3; i < 512; i += 4)
        expect(got[i] == (float)(i < 508 ? i : 0));
});

struct load_faults {
    bool global_rows, two_lines;
    int shift;
};

/* Element (row, col) of matrix i is 0x100 i + 0x10 row + col. */
static __global__ void load_kernel(uint32_t *registers, load_faults faults) {
    __shared__ __align__(16) uint16_t rows[33][8];
    int lane = (int)threadIdx.x;
    for (int col = 0; col < 8; col++)
        rows[lane][col] = (uint16_t)(0x100 * (lane / 8) + 0x10 * (lane % 8) + col);
    __syncwarp();
    uint32_t plain[4], transposed[4];
    if (faults.two_lines && lane < 16) load_matrices(plain, rows[lane]);
    load_matrices(plain, faults.global_rows ? static_cast<void *>(registers) : rows[lane] + faults.shift);
    load_matrices_transposed(transposed, rows[lane]);
    for (int i = 0; i < 4; i++) {
        registers[8 * lane + i] = plain[i];
        registers[8 * lane + 4 + i] = transposed[i];
    }
}

/* Four lanes in a row hold a row of each matrix, or a column. */
static test_case matrix_loads("matrix_loads", [] {
    stream s;
    device_array<uint32_t> registers(256);
    s.launch(load_kernel, 1, 32, 0, registers.data,
             load_faults{has_fault("global_rows"), has_fault("two_lines"), 4 * has_fault("misaligned")});
    std::vector<uint32_t> got = registers.read(s);
    expect(got[0] == 0x00010000 && got[4] == 0x00100000);
    expect(got[8 * 6 + 1] == 0x01150114 && got[8 * 6 + 4 + 1] == 0x01510141);
    expect(got[8 * 31 + 3] == 0x03770376 && got[8 * 28 + 4 + 2] == 0x02170207);
});

/* This goes element by element, in the terms of the PTX manual's section on fragments for mma.m16n8k16. */
template <class T> static __global__ void mma_kernel(float *c, const T *a, const T *b) {
    int group = (int)threadIdx.x >> 2, in_group = (int)threadIdx.x % 4;
    T a_elements[8], b_elements[4];
    float sums[4], *c_elements[4];
    for (int i = 0; i < 8; i++) {
        int row = i < 2 || (i >= 4 && i < 6) ? group : group + 8, col = in_group * 2 + (i & 1) + (i >= 4 ? 8 : 0);
        a_elements[i] = a[row * 16 + col];
    }
    for (int i = 0; i < 4; i++) {
        b_elements[i] = b[(in_group * 2 + (i & 1) + (i >= 2 ? 8 : 0)) * 8 + group];
        c_elements[i] = &c[(i < 2 ? group : group + 8) * 8 + in_group * 2 + (i & 1)];
        sums[i] = *c_elements[i];
    }
    uint32_t a_registers[4], b_registers[2];
    memcpy(a_registers, a_elements, sizeof a_registers);
    memcpy(b_registers, b_elements, sizeof b_registers);
    multiply_add<T>(sums, a_registers, b_registers[0], b_registers[1]);
    for (int i = 0; i < 4; i++)
        *c_elements[i] = sums[i];
}

/* Every sum is exact. In fp16, a is subnormal. */
template <class T> static void check_mma() {
    stream s;
    auto a = tabulate<T>(256, [](int i) { return 0x1p-22f * (float)(i * i % 37 - 18); });
    auto b = tabulate<T>(128, [](int i) { return (float)(i * i % 41 - 20); });
    auto wanted = tabulate<float>(128, [](int i) { return 0x1p-22f * (float)i; });
    device_array<T> left(s, a), right(s, b);
    device_array<float> c(s, wanted);
    s.launch(mma_kernel<T>, 1, 32, 0, c.data, left.data, right.data);
    for (int i = 0; i < 128; i++)
        for (int k = 0; k < 16; k++)
            wanted[i] += (float)a[i / 8 * 16 + k] * (float)b[k * 8 + i % 8];
    expect(c.read(s) == wanted);
}

static test_case tensor_cores("tensor_cores", [] {
    check_mma<__nv_bfloat16>();
    check_mma<__half>();
});
