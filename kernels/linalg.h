/* The back ends share these parts of the SVD, QR and eigh. They work in fp64, on sets of vectors, which are dense
 * arrays with one vector after another.
 *
 * One side's singular vectors are the eigenvectors of its Gram matrix. That squares the condition number, but fp64 has
 * enough digits down to 1e-9 of the largest singular value, and enough range at any fp32 scale. The other side's
 * vectors are their images under x, made orthonormal. */
#pragma once

#include <float.h>
#include <math.h>

#include "kernels/device.h"
#include "kernels/random.h"

#define LM_QR_NEGLIGIBLE 1e-7 /* lm_qr_job's r_inverse explains this. */

/* This returns k, the number of singular vectors that the job asks for, and checks that its shapes agree. */
static inline int64_t lm_svd_count(const lm_svd_job *job) {
    int64_t count = job->left.data ? job->left.cols : job->right.rows;
    assert(count > 0 && count <= lm_min(job->x.rows, job->x.cols));
    assert(!job->left.data || job->left.rows == job->x.rows);
    assert(!job->right.data || (job->right.rows == count && job->right.cols == job->x.cols));
    return count;
}

/* This says whether to find the left vectors first, and the right ones from them. The shorter vectors come first, and
 * for a square matrix those that the job asks for. */
static inline bool lm_svd_left_first(const lm_svd_job *job) {
    return job->x.rows < job->x.cols || (job->x.rows == job->x.cols && !job->right.data);
}

/* This returns n, and checks that the job's shapes agree. */
static inline int64_t lm_eigh_side(const lm_eigh_job *job) {
    int64_t side = job->x.rows;
    assert(side > 0 && job->x.cols == side && job->vectors.rows == side && job->vectors.cols == side);
    assert(!job->values.data || (job->values.rows == 1 && job->values.cols == side));
    return side;
}

static inline bool lm_qr_is_for_q_alone(const lm_qr_job *job) {
    return !job->r.data && !job->r_inverse.data;
}

/* This returns the nearest finite fp32 value. */
LM_ON_ANY_DEVICE float lm_saturate(double value) {
    return (float)fmin(fmax(value, (double)-FLT_MAX), (double)FLT_MAX);
}

enum { LM_CARVING_BYTES = 256 };

/* A carver is a bump allocator over a workspace. It aligns arrays to LM_CARVING_BYTES, so that no result depends on
 * where the workspace lies. With a NULL `start` it only counts bytes. */
typedef struct {
    char *start;
    int64_t bytes;
} lm_carver;

static inline void *lm_carve(lm_carver *from, int64_t count, size_t size) {
    void *array = from->start ? from->start + from->bytes : NULL;
    from->bytes += lm_ceil_div(count * (int64_t)size, LM_CARVING_BYTES) * LM_CARVING_BYTES;
    return array;
}

/* The carver starts `offset` bytes after the workspace's first aligned address. */
static inline lm_carver lm_carver_at(lm_tensor workspace, int64_t offset) {
    assert(workspace.data && workspace.dtype == LM_U8 && workspace.rows == 1);
    return (lm_carver){(char *)workspace.data + -(uintptr_t)workspace.data % LM_CARVING_BYTES + offset, 0};
}
