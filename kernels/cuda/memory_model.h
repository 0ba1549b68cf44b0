/* This file has every size that decides how much memory a run takes on a GPU. It needs no CUDA, so that a plan can be
 * made without the module. */
#pragma once

#include <limits.h>

#include "kernels/linalg.h"

enum {
    LM_CUDA_SCRATCH_BYTES = 32 << 20,   /* cuBLAS asks for this workspace on Hopper. */
    LM_CUDA_TABLE_BYTES = 2 << 20,      /* The job tables of multi-tensor launches follow the scratch. */
    LM_CUDA_LIBRARY_MARGIN = 256 << 20, /* This is left free for kernels, which load at their first use. */
    LM_CUDA_PANEL = 1024,               /* The SVD widens this many rows or columns at a time. */
};

static inline void lm_cuda_set_sizes(lm_device *device) {
    device->micro_batch_tokens = 1 << 14;
    device->micro_batch_elements = 1 << 28; /* These are about 8 GiB of activations in 16 bits. */
    device->chunk_elements = 1 << 28;
    device->width_multiple = 64; /* In 16 bits this is a cache line of 128 bytes. */
    device->row_multiple = 128;  /* This is the height of a matmul's tile. */
    device->page_bytes = 2 << 20;
    device->batch_bytes = 512 << 20; /* A kernel over so much memory takes far longer than its launch. */
}

/* QR and the SVD both need this workspace for `count` vectors of this length. */
typedef struct {
    int length, count;
    double *vectors, *tau;
    double *pivots;  /* Each vector gets the sign of its pivot. */
    double *squares; /* x's sum of squares */
    double *least;   /* the largest pivot that is negligible */
    int32_t *info;
} lm_cuda_qr_workspace;

typedef struct {
    int side;
    double *gram; /* The Gram matrix's eigenvectors replace it. */
    double *values, *panel;
    lm_cuda_qr_workspace other;
} lm_cuda_svd_workspace;

typedef struct {
    double *matrix; /* [side, side]; the eigenvectors replace it */
    double *values, *pivots;
    double *squares; /* the sum of squares of x's lower triangle */
    int32_t *info;
} lm_cuda_eigh_workspace;

static inline double *lm_carve_doubles(lm_carver *from, int64_t count) {
    return (double *)lm_carve(from, count, sizeof(double));
}

static inline lm_cuda_qr_workspace lm_cuda_carve_qr(lm_carver *from, int64_t length, int64_t count) {
    assert(count <= length && length <= INT_MAX);
    lm_cuda_qr_workspace w;
    w.length = (int)length;
    w.count = (int)count;
    w.tau = lm_carve_doubles(from, count);
    w.pivots = lm_carve_doubles(from, count);
    w.squares = lm_carve_doubles(from, 1);
    w.least = lm_carve_doubles(from, 1);
    w.info = (int32_t *)lm_carve(from, 1, sizeof(int32_t));
    w.vectors = lm_carve_doubles(from, count * length);
    return w;
}

/* The other side's vectors and the panel come last, since the eigensolver works over them. */
static inline lm_cuda_svd_workspace lm_cuda_carve_svd(lm_carver *from, int64_t rows, int64_t cols, int64_t count) {
    int64_t side = lm_min(rows, cols), other_side = lm_max(rows, cols);
    lm_cuda_svd_workspace w;
    w.side = (int)side;
    w.gram = lm_carve_doubles(from, side * side);
    w.values = lm_carve_doubles(from, side);
    w.other = lm_cuda_carve_qr(from, other_side, count);
    w.panel = lm_carve_doubles(from, side * lm_min(LM_CUDA_PANEL, other_side));
    return w;
}

static inline lm_cuda_eigh_workspace lm_cuda_carve_eigh(lm_carver *from, int64_t side) {
    assert(side <= INT_MAX);
    lm_cuda_eigh_workspace w;
    w.matrix = lm_carve_doubles(from, side * side);
    w.values = lm_carve_doubles(from, side);
    w.pivots = lm_carve_doubles(from, side);
    w.squares = lm_carve_doubles(from, 1);
    w.info = (int32_t *)lm_carve(from, 1, sizeof(int32_t));
    return w;
}

/* These return the doubles of workspace that cuSOLVER wants for the QR of a[length, count], and for the
 * eigendecomposition of a[side, side]. */
typedef int64_t lm_cuda_qr_work(lm_device *device, int length, int count);
typedef int64_t lm_cuda_eigen_work(lm_device *device, int side);

static inline int64_t lm_cuda_eigh_bytes(lm_device *device, int64_t side, lm_cuda_eigen_work *eigen_work) {
    lm_carver counter = {NULL, 0};
    lm_cuda_carve_eigh(&counter, side);
    lm_carve_doubles(&counter, eigen_work(device, (int)side));
    return LM_CARVING_BYTES + counter.bytes;
}

static inline int64_t lm_cuda_qr_bytes(lm_device *device, int64_t rows, int64_t cols, lm_cuda_qr_work *qr_work) {
    lm_carver counter = {NULL, 0};
    lm_cuda_qr_workspace w = lm_cuda_carve_qr(&counter, lm_max(rows, cols), lm_min(rows, cols));
    lm_carve_doubles(&counter, (int64_t)w.count * w.count);
    lm_carve_doubles(&counter, qr_work(device, w.length, w.count));
    return LM_CARVING_BYTES + counter.bytes;
}

static inline int64_t lm_cuda_svd_bytes(lm_device *device, int64_t rows, int64_t cols, int64_t vectors,
                                        lm_cuda_eigen_work *eigen_work, lm_cuda_qr_work *qr_work) {
    lm_carver counter = {NULL, 0};
    lm_cuda_svd_workspace w = lm_cuda_carve_svd(&counter, rows, cols, lm_min(vectors, lm_min(rows, cols)));
    int64_t idle = (int64_t)w.other.length * w.other.count + w.side * lm_min(LM_CUDA_PANEL, w.other.length);
    lm_carve_doubles(&counter,
                     lm_max(eigen_work(device, w.side) - idle, qr_work(device, w.other.length, w.other.count)));
    return LM_CARVING_BYTES + counter.bytes;
}
