/* This GEMM is the arithmetic behind cublasLtMatmul and the batched GEMM. */
#pragma once

#include <library_types.h>

#include <cstdint>

#include "tests/emulator/machine/footprint.h"

namespace emulator {

/* A layout is column-major. */
struct matrix_layout {
    cudaDataType type;
    int64_t rows, cols, ld;

    size_t element_bytes() const {
        return type == CUDA_R_32F ? 4 : 2;
    }

    size_t span_bytes() const {
        return ((cols - 1) * ld + rows) * element_bytes();
    }

    bool operator==(const matrix_layout &other) const {
        return type == other.type && rows == other.rows && cols == other.cols && ld == other.ld;
    }
};

struct stored_matrix {
    matrix_layout layout;
    const void *data;

    void add_to(byte_ranges &ranges) const {
        ranges.add(data, layout.rows * layout.element_bytes(), layout.cols, layout.ld * layout.element_bytes());
    }
};

/* A GEMM sets d = alpha op(a) op(b) + beta c. If beta is 0, c is not read. */
struct gemm {
    stored_matrix a, b, c, d;
    bool transpose_a, transpose_b;
    float alpha, beta;
    bool tf32;
    uint64_t algorithm;       /* This decides where k is split. */
    bool rounds_partial_sums; /* The first partial sum is rounded to d's type. */
};

void compute(const gemm &p);

} // namespace emulator
