#include "train/optimizers/parts/projector.h"

#include "kernels/random.h"

enum { EXTRA_VECTORS = 16, POWER_ITERATIONS = 2 };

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

void lm_basis_find(lm_basis basis, const lm_workspace *workspace, lm_tensor x) {
    lm_svd(workspace, basis.side == LM_LEFT ? (lm_svd_job){.left = basis.vectors, .x = x}
                                            : (lm_svd_job){.right = basis.vectors, .x = x});
}

void lm_basis_orthonormalize(lm_basis basis, const lm_workspace *workspace) {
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
    sketch->far = lm_basis_shape(lm_other_side(basis.side), rows, cols, width);
    declare_like(setup, &sketch->near.vectors, sketch->near);
    declare_like(setup, &sketch->far.vectors, sketch->far);
}

void lm_basis_sketch(lm_basis basis, const lm_sketch *sketch, const lm_workspace *workspace, lm_tensor x,
                     uint64_t key) {
    lm_device *device = workspace->device;
    device->fill_normal(device, sketch->near.vectors, key, 1);
    for (int i = 0; i <= POWER_ITERATIONS; i++) {
        lm_basis_down(sketch->near, device, sketch->far.vectors, x, 1);
        lm_basis_orthonormalize(sketch->far, workspace);
        lm_basis_down(sketch->far, device, sketch->near.vectors, x, 1);
    }
    lm_basis_find(basis, workspace, sketch->near.vectors);
}

void lm_basis_scratch_declare(lm_basis_scratch *scratch, const lm_setup *setup, lm_basis basis) {
    declare_like(setup, &scratch->spare, basis);
    declare_like(setup, &scratch->old, basis);
    lm_declare_scratch(setup, &scratch->square, lm_basis_rank(basis), lm_basis_rank(basis));
}

/* The polar factor of Z = U S V^T is U V^T, and U is Z V with its columns made unit. */
void lm_basis_randomize(lm_basis basis, const lm_basis_scratch *scratch, const lm_workspace *workspace, uint64_t key) {
    lm_device *device = workspace->device;
    lm_basis short_vectors = {lm_other_side(basis.side), scratch->square};
    device->fill_normal(device, basis.vectors, key, 1);
    lm_basis_find(short_vectors, workspace, basis.vectors);
    lm_basis_down(short_vectors, device, scratch->spare, basis.vectors, 1);
    lm_basis_orthonormalize((lm_basis){basis.side, scratch->spare}, workspace);
    lm_basis_up(short_vectors, device, basis.vectors, scratch->spare, 1, 0);
}

void lm_basis_carry(lm_basis basis, const lm_basis_scratch *scratch, lm_device *device, lm_tensor x, lm_tensor spare) {
    lm_basis_down(basis, device, scratch->square, scratch->old, 1);
    LM_COMPUTE(device, "spare = x", spare, x);
    lm_basis_up((lm_basis){basis.side, scratch->square}, device, x, spare, 1, 0);
}

static const char *const proj_types[] = {"std", "reverse_std", "left", "right", "full", NULL};
static const char *const svd_methods[] = {"exact", "randomized", NULL};

#define OPTION(field, type) LM_OPTION(lm_projector_options, field, type)

static const lm_option projector_options[] = {
    {OPTION(opt_rank, LM_OPT_COUNT), "-1",
     "the rank of the gradient's projection, if it should differ from --rank; -1 or 0 uses --rank", .min = -1,
     .shapes_result = true},
    {OPTION(update_proj_gap, LM_OPT_COUNT), "50", "steps between refreshes of the projector", .min = 1,
     .shapes_result = true},
    {OPTION(proj_type, LM_OPT_CHOICE), "std",
     "the side of the gradient that is projected; std takes the smaller side, and full takes both",
     .choices = proj_types, .shapes_result = true},
    {OPTION(svd_method, LM_OPT_CHOICE), "exact", "how the projector's SVD is computed", .choices = svd_methods,
     .shapes_result = true},
    {NULL},
};

static const lm_option scale_options[] = {
    {OPTION(galore_scale, LM_OPT_REAL), "1", "the projected update is multiplied by this", .shapes_result = true},
    {NULL},
};

lm_projector_options lm_projector_settings;
const lm_option_group lm_projector_option_group = {"GaLore, Fira, APOLLO, GoLore and LDAdam", projector_options,
                                                   &lm_projector_settings};
const lm_option_group lm_galore_scale_option_group = {"GaLore, Fira and GoLore", scale_options, &lm_projector_settings};

static bool uses_side(lm_side side, int64_t rows, int64_t cols) {
    lm_side smaller = rows >= cols ? LM_RIGHT : LM_LEFT;
    switch (lm_projector_settings.proj_type) {
    case LM_PROJECT_STD: return side == smaller;
    case LM_PROJECT_REVERSE_STD: return side != smaller;
    case LM_PROJECT_LEFT: return side == LM_LEFT;
    case LM_PROJECT_RIGHT: return side == LM_RIGHT;
    default: return true;
    }
}

int64_t lm_projector_rank(const lm_setup *setup) {
    return lm_projector_settings.opt_rank > 0 ? lm_projector_settings.opt_rank : setup->rank;
}

void lm_projector_declare(lm_projector *p, lm_slot *slot) {
    int64_t rows = slot->weight.rows, cols = slot->weight.cols;
    int64_t rank = lm_min(lm_projector_rank(slot->setup), lm_min(rows, cols));
    for (lm_side side = LM_LEFT; side <= LM_RIGHT; side++) {
        if (!uses_side(side, rows, cols)) continue;
        lm_basis *basis = &p->bases[p->count++];
        *basis = lm_basis_shape(side, rows, cols, rank);
        lm_declare_state(slot, &basis->vectors, side == LM_LEFT ? "left_basis" : "right_basis", LM_F32,
                         basis->vectors.rows, basis->vectors.cols);
        *(side == LM_LEFT ? &slot->left_basis : &slot->right_basis) = &basis->vectors;
    }
    int64_t reduced_rows = uses_side(LM_LEFT, rows, cols) ? rank : rows;
    int64_t reduced_cols = uses_side(LM_RIGHT, rows, cols) ? rank : cols;
    lm_declare_scratch(slot->setup, &p->reduced, reduced_rows, reduced_cols);
    lm_declare_scratch(slot->setup, &p->direction, reduced_rows, reduced_cols);
    if (p->count == 2) lm_declare_scratch(slot->setup, &p->halfway, rank, cols);
}

/* Per-layer updates are chosen for their memory, which should not grow with the threads. */
static int64_t matrices_at_once(const lm_setup *setup) {
    const lm_model *model = setup->model;
    return setup->shards->storage.per_layer ? 1 : lm_ceil_div(model->linears.count, model->device->comm->world_size);
}

void lm_projector_declare_svd(lm_projector *p, const lm_setup *setup, int64_t rows, int64_t cols) {
    for (int i = 0; i < p->count; i++) {
        if (lm_projector_settings.svd_method == LM_SVD_RANDOMIZED)
            lm_sketch_declare(&p->sketches[i], setup, p->bases[i], rows, cols);
        else
            lm_workspace_reserve_svd(setup->workspace, rows, cols, lm_basis_rank(p->bases[i]), matrices_at_once(setup));
    }
}

bool lm_projector_is_due(const lm_slot *slot, const lm_step *step) {
    (void)step;
    return slot->is_target && slot->steps % lm_projector_settings.update_proj_gap == 0;
}

uint64_t lm_projector_key(uint64_t seed, const char *name, const lm_step *step, lm_basis basis) {
    return lm_random_bits(lm_update_key(seed, LM_RANDOM_BASIS, name, step->update), basis.side);
}

/* Clipping and loss scaling leave the singular vectors as they are. */
void lm_projector_find(const lm_projector *p, const lm_slot *slot, const lm_step *step) {
    const lm_model *model = step->setup->model;
    lm_tensor gradient = slot->raw_gradient;
    for (int i = 0; i < p->count; i++) {
        if (lm_projector_settings.svd_method == LM_SVD_RANDOMIZED)
            lm_basis_sketch(p->bases[i], &p->sketches[i], step->workspace, gradient,
                            lm_projector_key(model->seed, slot->parameter->name, step, p->bases[i]));
        else
            lm_basis_find(p->bases[i], step->workspace, gradient);
    }
}

void lm_projector_refresh(const lm_projector *p, const lm_slot *slot, const lm_step *step) {
    if (lm_take_turn(step->workspace)) lm_projector_find(p, slot, step);
    for (int i = 0; i < p->count; i++)
        lm_share(step->workspace, p->bases[i].vectors);
}

void lm_projector_down(const lm_projector *p, const lm_slot *slot, lm_device *device) {
    if (slot->gradient_is_projected) {
        lm_tensor reduced = p->reduced, gradient = slot->raw_gradient;
        double scale = slot->gradient_scale;
        LM_COMPUTE(device, "reduced = scale * gradient", reduced, gradient, scale);
        return;
    }
    lm_basis_down(p->bases[0], device, p->count == 2 ? p->halfway : p->reduced, slot->raw_gradient,
                  slot->gradient_scale);
    if (p->count == 2) lm_basis_down(p->bases[1], device, p->reduced, p->halfway, 1);
}

void lm_projector_up(const lm_projector *p, lm_device *device, lm_tensor out, lm_tensor x, double alpha, double beta) {
    if (p->count == 2) lm_basis_up(p->bases[1], device, p->halfway, x, 1, 0);
    lm_basis_up(p->bases[0], device, out, p->count == 2 ? p->halfway : x, alpha, beta);
}
