/* The files of the CPU back end share these types and helpers. */
#pragma once

#include <math.h>
#include <omp.h>

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/gemm.h"
#include "kernels/cpu/scratch.h"
#include "kernels/cpu/vector/row_kernels.h"
#include "kernels/cpu/vector/tile_kernels.h"
#include "kernels/random.h"

typedef struct {
    int threads;
    const lm_row_kernels *const *row; /* Each element type has a table. */
    const lm_tile_kernels *tiles;
    lm_scratch *scratch; /* Each thread has its own. */
    lm_gemm_library library;
} lm_cpu;

static inline const lm_row_kernels *kernels_for(const lm_cpu *cpu, lm_tensor t) {
    assert(t.dtype <= LM_F16);
    return cpu->row[t.dtype];
}

static inline lm_scratch *own_scratch(const lm_cpu *cpu) {
    return cpu->scratch + omp_get_thread_num();
}

static inline lm_scratch_arena panel_arena(const lm_cpu *cpu) {
    return (lm_scratch_arena){own_scratch(cpu)->panels, 2 * (int64_t)LM_PANEL_FLOATS};
}

static inline lm_tensor widened(const lm_cpu *cpu, lm_scratch_arena *arena, lm_tensor x) {
    lm_tensor wide = lm_scratch_take(arena, x);
    if (x.dtype != LM_F32) kernels_for(cpu, x)->widen(wide, x);
    return wide;
}

/* This rounds the fp32 sums into a 16-bit result. An fp32 result already is the sums. */
static inline void store_sums(const lm_cpu *cpu, lm_tensor result, lm_tensor sums) {
    if (result.dtype != LM_F32) kernels_for(cpu, result)->narrow(result, sums);
}

/* This returns the level's tables of row kernels, indexed by element type. */
const lm_row_kernels *const *lm_cpu_row_kernels(lm_vector_level level);

/* Each of these fills in its own operations in the device table. */
void lm_cpu_install_memory(lm_device *device);
void lm_cpu_install_matmul(lm_device *device);
void lm_cpu_install_linalg(lm_device *device);
void lm_cpu_install_batched_qr(lm_device *device);
void lm_cpu_install_model_ops(lm_device *device);
void lm_cpu_install_attention(lm_device *device);
void lm_cpu_install_tensor_ops(lm_device *device);

static inline float *floats(lm_tensor t, int64_t row) {
    assert(t.dtype == LM_F32);
    return (float *)t.data + row * t.stride;
}

static inline void *row_of(lm_tensor t, int64_t row) {
    return lm_element(t, row, 0);
}

static inline void set_to_zero(lm_tensor t) {
    for (int64_t r = 0; r < t.rows; r++)
        memset(row_of(t, r), 0, (size_t)(t.cols * lm_dtype_bytes(t.dtype)));
}

static inline const int32_t *indices(lm_tensor t) {
    assert(t.dtype == LM_I32 && t.rows == 1);
    return t.data;
}

/* At a rate of 0 any key keeps everything. */
static inline uint64_t dropout_row_key(const lm_dropout *d, int64_t row) {
    if (d->rate == 0) return 0;
    assert(d->token_index.dtype == LM_I64 && row < d->token_index.cols);
    return lm_random_bits(d->key, ((const uint64_t *)d->token_index.data)[row]);
}

/* This returns part `index` of `parts` nearly equal ones, which start at aligned offsets. A part may be empty. */
static inline lm_interval lm_part(int64_t length, int64_t index, int64_t parts) {
    int64_t first = lm_min(length, lm_aligned(length * index / parts));
    return (lm_interval){first, lm_min(length, lm_aligned(length * (index + 1) / parts)) - first};
}

static inline lm_tensor block_of(lm_tensor t, lm_interval rows, lm_interval cols) {
    return lm_cols(lm_rows(t, rows.first, rows.count), cols.first, cols.count);
}

/* This makes draws 2 * pair and 2 * pair + 1 of a stream of standard normal values, by the Box-Muller transform. */
static inline void lm_normal_pair(float out[2], uint64_t key, int64_t pair) {
    lm_polar point = lm_normal_polar(key, pair);
    out[0] = point.radius * cosf(point.angle);
    out[1] = point.radius * sinf(point.angle);
}
