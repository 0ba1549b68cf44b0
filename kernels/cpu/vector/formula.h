/* This is the interpreter of formulas, for the table in row_kernels.c. Each instruction runs over a tile, which is
 * large enough to pay for decoding it, and small enough that the registers stay in the L1 cache. */
#pragma once

#include "kernels/cpu/vector/elements.h"
#include "kernels/formula.h"

enum { TILE_VECTORS = 16, TILE_COLS = TILE_VECTORS * LANES, TILE_PREFETCH_BYTES = 1024, CACHE_LINE = 64 };

/* A tile is part of one row, or several short rows. In a register, each row starts a new vector. */
typedef struct {
    int64_t row, col, rows, cols;
} tile;

static inline char *tile_start(const lm_tensor *t, lm_dtype dtype, int64_t row, int64_t col) {
    return (char *)t->data + ((t->rows == 1 ? 0 : row * t->stride) + (t->cols == 1 ? 0 : col)) * lm_dtype_bytes(dtype);
}

/* Memory would otherwise stand idle during the arithmetic. The address may be past the tensor's end. */
static inline void prefetch_later_tile(const char *start, lm_dtype dtype) {
    int64_t bytes = TILE_COLS * lm_dtype_bytes(dtype);
    for (int64_t offset = TILE_PREFETCH_BYTES; offset < TILE_PREFETCH_BYTES + bytes; offset += CACHE_LINE)
        __builtin_prefetch((const void *)((uintptr_t)start + offset)); /* NOLINT(performance-no-int-to-ptr) */
}

static inline __attribute__((always_inline)) void move_as(lm_dtype dtype, bool stores, vec *values, const lm_tensor *t,
                                                          tile at) {
    if (at.cols == TILE_COLS && t->cols > 1) {
        char *start = tile_start(t, dtype, at.row, at.col);
        if (!stores) prefetch_later_tile(start, dtype);
        for (int64_t k = 0; k < TILE_VECTORS; k++)
            if (stores)
                put_as(dtype, start, k * LANES, values[k], LANES);
            else
                values[k] = get_as(dtype, start, k * LANES, LANES);
        return;
    }
    for (int64_t r = at.row; r < at.row + at.rows; r++) {
        char *start = tile_start(t, dtype, r, at.col);
        vec repeated = splat(!stores && t->cols == 1 ? get_as(dtype, start, 0, 1)[0] : 0);
        for (int64_t i = 0; i < at.cols; i += LANES, values++)
            if (stores)
                put_as(dtype, start, i, *values, at.cols - i);
            else
                *values = t->cols == 1 ? repeated : get_as(dtype, start, i, at.cols - i);
    }
}

/* This copies between a register and a tensor, by loops that are compiled for each type. */
static inline __attribute__((always_inline)) void move(bool stores, vec *values, const lm_tensor *t, tile at) {
    if (t->dtype == LM_F32)
        move_as(LM_F32, stores, values, t, at);
    else if (t->dtype == LM_BF16)
        move_as(LM_BF16, stores, values, t, at);
    else
        move_as(LM_F16, stores, values, t, at);
}

/* This and call_library stay out of line, where they do not slow the loop over the instructions. */
static __attribute__((noinline)) void store_stochastically(const vec *values, const lm_tensor *t,
                                                           const lm_rounding *rounding, tile at) {
    for (int64_t r = 0; r < at.rows; r++, values += lm_ceil_div(at.cols, LANES))
        put_stochastically(*t, rounding, at.row + r, at.col, (const float *)values, at.cols);
}

/* These go through the C library, which is right for every argument, since few formulas use them on large tensors. */
static __attribute__((noinline, cold)) void call_library(lm_operation operation, vec *out, const vec *a, const vec *b) {
    for (int k = 0; k < TILE_VECTORS; k++)
        for (int i = 0; i < LANES; i++)
            out[k][i] = operation == LM_OP_EXP   ? expf(a[k][i])
                        : operation == LM_OP_LOG ? logf(a[k][i])
                                                 : powf(a[k][i], b[k][i]);
}

static inline vec one_where(vec_mask mask) {
    return choose(mask, splat(1), splat(0));
}

/* The loop always covers a whole register, so that it is unrolled. */
#define FOR_TILE(expression) _Pragma("GCC unroll 16") for (int k = 0; k < TILE_VECTORS; k++) out[k] = (expression)

static inline void operate(lm_operation operation, vec *out, const vec *a, const vec *b, const vec *c) {
    switch (operation) {
    case LM_OP_SQRT: FOR_TILE(vec_sqrt(a[k])); break;
    case LM_OP_ABS: FOR_TILE(vec_abs(a[k])); break;
    case LM_OP_SIGN: FOR_TILE(one_where(a[k] > 0) - one_where(a[k] < 0)); break;
    case LM_OP_TANH: FOR_TILE(vec_tanh(a[k])); break;
    case LM_OP_EXP:
    case LM_OP_LOG:
    case LM_OP_POW: call_library(operation, out, a, b); break;
    case LM_OP_ADD: FOR_TILE(a[k] + b[k]); break;
    case LM_OP_SUBTRACT: FOR_TILE(a[k] - b[k]); break;
    case LM_OP_MULTIPLY: FOR_TILE(a[k] * b[k]); break;
    case LM_OP_DIVIDE: FOR_TILE(a[k] / b[k]); break;
    case LM_OP_MIN: FOR_TILE(vec_min(a[k], b[k])); break;
    case LM_OP_MAX: FOR_TILE(vec_max(a[k], b[k])); break;
    case LM_OP_LESS: FOR_TILE(one_where(a[k] < b[k])); break;
    case LM_OP_LESS_OR_EQUAL: FOR_TILE(one_where(a[k] <= b[k])); break;
    case LM_OP_EQUAL: FOR_TILE(one_where(a[k] == b[k])); break;
    default: FOR_TILE(choose(a[k] != 0, b[k], c[k]));
    }
}

static void compute(const lm_formula *f, lm_interval rows, lm_interval cols) {
    vec values[LM_FORMULA_REGISTERS + LM_FORMULA_CONSTANTS][TILE_VECTORS];
    memset(values, 0, f->register_count * sizeof *values);
    for (int i = 0; i < f->constant_count; i++)
        for (int k = 0; k < TILE_VECTORS; k++)
            values[LM_FORMULA_REGISTERS + i][k] = splat(f->constants[i]);
    int64_t row_end = rows.first + rows.count, col_end = cols.first + cols.count;
    int64_t tile_rows = lm_max(1, TILE_VECTORS / lm_max(1, lm_ceil_div(cols.count, LANES)));
    for (int64_t row = rows.first; row < row_end; row += tile_rows)
        for (int64_t col = cols.first; col < col_end; col += TILE_COLS) {
            tile at = {row, col, lm_min(tile_rows, row_end - row), lm_min(TILE_COLS, col_end - col)};
            const lm_instruction *i = f->instructions, *end = i + f->instruction_count;
            for (; i->operation == LM_OP_LOAD; i++)
                move(false, values[i->result], &f->tensors[i->tensor], at);
            for (; i->operation != LM_OP_STORE; i++)
                operate(i->operation, values[i->result], values[i->inputs[0]], values[i->inputs[1]],
                        values[i->inputs[2]]);
            for (; i < end; i++)
                if (f->roundings[i->tensor].stochastic)
                    store_stochastically(values[i->inputs[0]], &f->tensors[i->tensor], &f->roundings[i->tensor], at);
                else
                    move(true, values[i->inputs[0]], &f->tensors[i->tensor], at);
        }
}
