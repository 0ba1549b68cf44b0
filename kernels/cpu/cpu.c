#include "kernels/cpu/internal.h"

#include <stdio.h>
#include <stdlib.h>

#ifdef __x86_64__
#include <cpuid.h>

/* Not every compiler's __builtin_cpu_supports knows this one. */
static bool has_f16c(void) {
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}
#endif

lm_vector_level lm_cpu_vector_level(void) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq"))
        return lm_gemm_has_bf16() ? LM_VECTORS_AVX512_BF16 : LM_VECTORS_AVX512;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c()) return LM_VECTORS_AVX2;
#endif
    return LM_VECTORS_BASELINE;
}

static const lm_row_kernels *const row_kernels[][LM_F16 + 1] = {
    [LM_VECTORS_BASELINE] = {&lm_row_kernels_baseline_f32, &lm_row_kernels_baseline_bf16, &lm_row_kernels_baseline_f16},
#ifdef __x86_64__
    [LM_VECTORS_AVX2] = {&lm_row_kernels_avx2_f32, &lm_row_kernels_avx2_bf16, &lm_row_kernels_avx2_f16},
    [LM_VECTORS_AVX512] = {&lm_row_kernels_avx512_f32, &lm_row_kernels_avx512_bf16, &lm_row_kernels_avx512_f16},
#endif
};

static const lm_tile_kernels *const tile_kernels[] = {
    [LM_VECTORS_BASELINE] = &lm_tile_kernels_baseline,
#ifdef __x86_64__
    [LM_VECTORS_AVX2] = &lm_tile_kernels_avx2,
    [LM_VECTORS_AVX512] = &lm_tile_kernels_avx512,
#endif
};

const lm_row_kernels *const *lm_cpu_row_kernels(lm_vector_level level) {
    assert(level <= lm_cpu_vector_level());
    return row_kernels[lm_min(level, LM_VECTORS_AVX512)];
}

static void close_device(lm_device *device) {
    lm_cpu *cpu = device->state;
    lm_comm_wait_all_collectives();
    if (cpu->scratch) device->release(device, cpu->scratch, cpu->threads * (int64_t)sizeof *cpu->scratch);
    free(cpu);
    *device = (lm_device){0};
}

bool lm_cpu_open(lm_device *device, const lm_comm *comm, int threads, lm_vector_level level) {
    assert(threads > 0);
    lm_cpu *cpu = malloc(sizeof *cpu);
    if (!cpu) return false;
    *device = (lm_device){.threads = threads, .widens_weights = true, .comm = comm, .state = cpu};
    lm_cpu_install_memory(device);
    device->close = close_device;
    *cpu = (lm_cpu){.threads = threads,
                    .row = lm_cpu_row_kernels(level),
                    .tiles = tile_kernels[lm_min(level, LM_VECTORS_AVX512)],
                    .library = lm_gemm_open(level, lm_cpu_vector_level())};
    cpu->scratch = device->allocate(device, threads * (int64_t)sizeof *cpu->scratch);
    if (!cpu->scratch) {
        close_device(device);
        return false;
    }
    snprintf(device->description, sizeof device->description, "cpu (%d thread%s, %s, %s)", threads,
             threads == 1 ? "" : "s", cpu->row[LM_F32]->name, cpu->library.name);
    lm_cpu_install_matmul(device);
    lm_cpu_install_linalg(device);
    lm_cpu_install_batched_qr(device);
    lm_cpu_install_model_ops(device);
    lm_cpu_install_attention(device);
    lm_cpu_install_tensor_ops(device);
    return true;
}
