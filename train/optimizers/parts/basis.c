#include "train/optimizers/parts/basis.h"

enum { EXTRA_VECTORS = 16, POWER_ITERATIONS = 2 };

static lm_side other_side(lm_side side) {
    return side == LM_LEFT ? LM_RIGHT : LM_LEFT;
}

lm_basis lm_basis_shape(lm_side side, int64_t rows, int64_t cols, int64_t rank) {
    return (lm_basis){side, {.rows = side == LM_LEFT ? rows : rank, .cols = side == LM_LEFT ? rank : cols}};
}

void lm_basis_down(lm_basis basis, lm_device *device, lm_tensor out, lm_tensor x, double alpha) {
    if (basis.side == LM_LEFT)
        device->matmul(device, out, basis.vectors, x, (lm_product){.transpose_a = true, .alpha = (float)alpha});
    else
        device->matmul(device, out, x, basis.vectors, (lm_product){.transpose_b = true, .alpha = (float)alpha});
}

void lm_basis_up(lm_basis basis, lm_device *device, lm_tensor out, lm_tensor x, double alpha, double beta) {
    bool left = basis.side == LM_LEFT;
    device->matmul(device, out, left ? basis.vectors : x, left ? x : basis.vectors,
                   (lm_product){.alpha = (float)alpha, .beta = (float)beta});
}

lm_svd_job lm_basis_svd_job(lm_basis basis, lm_tensor x) {
    return basis.side == LM_LEFT ? (lm_svd_job){.left = basis.vectors, .x = x}
                                 : (lm_svd_job){.right = basis.vectors, .x = x};
}

static void orthonormalize(lm_basis basis, const lm_workspace *workspace) {
    lm_qr(workspace, (lm_qr_job){.q = basis.vectors, .x = basis.vectors, .transposed = basis.side == LM_RIGHT});
}

static void declare_like(const lm_setup *setup, lm_tensor *tensor, lm_basis like) {
    lm_declare_scratch(setup, tensor, like.vectors.rows, like.vectors.cols);
    lm_workspace_reserve_svd(setup->workspace, like.vectors.rows, like.vectors.cols, lm_basis_rank(like), 1);
    lm_workspace_reserve_qr(setup->workspace, like.vectors.rows, like.vectors.cols);
}

void lm_sketch_declare(lm_sketch *sketch, const lm_setup *setup, lm_basis basis, int64_t rows, int64_t cols) {
    int64_t width = lm_min(lm_basis_rank(basis) + EXTRA_VECTORS, lm_min(rows, cols));
    sketch->near = lm_basis_shape(basis.side, rows, cols, width);
    sketch->far = lm_basis_shape(other_side(basis.side), rows, cols, width);
    declare_like(setup, &sketch->near.vectors, sketch->near);
    declare_like(setup, &sketch->far.vectors, sketch->far);
}

void lm_basis_sketch(lm_basis basis, const lm_sketch *sketch, const lm_workspace *workspace, lm_tensor x,
                     uint64_t key) {
    lm_device *device = workspace->device;
    device->fill_normal(device, sketch->near.vectors, key, 1);
    for (int i = 0; i <= POWER_ITERATIONS; i++) {
        lm_basis_down(sketch->near, device, sketch->far.vectors, x, 1);
        orthonormalize(sketch->far, workspace);
        lm_basis_down(sketch->far, device, sketch->near.vectors, x, 1);
    }
    lm_svd(workspace, lm_basis_svd_job(basis, sketch->near.vectors));
}

void lm_basis_room_declare(lm_basis_room *room, const lm_setup *setup, lm_basis basis) {
    declare_like(setup, &room->spare, basis);
    declare_like(setup, &room->old, basis);
    lm_declare_scratch(setup, &room->square, lm_basis_rank(basis), lm_basis_rank(basis));
}

/* Of Z = U S V^T it is U V^T, and U is Z V with its columns made unit. */
void lm_basis_randomize(lm_basis basis, const lm_basis_room *room, const lm_workspace *workspace, uint64_t key) {
    lm_device *device = workspace->device;
    lm_basis short_vectors = {other_side(basis.side), room->square};
    device->fill_normal(device, basis.vectors, key, 1);
    lm_svd(workspace, lm_basis_svd_job(short_vectors, basis.vectors));
    lm_basis_down(short_vectors, device, room->spare, basis.vectors, 1);
    orthonormalize((lm_basis){basis.side, room->spare}, workspace);
    lm_basis_up(short_vectors, device, basis.vectors, room->spare, 1, 0);
}

void lm_basis_carry(lm_basis basis, const lm_basis_room *room, lm_device *device, lm_tensor x, lm_tensor spare) {
    lm_basis_down(basis, device, room->square, room->old, 1);
    LM_COMPUTE(device, "spare = x", spare, x);
    lm_basis_up((lm_basis){basis.side, room->square}, device, x, spare, 1, 0);
}
