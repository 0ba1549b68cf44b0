#include "train/optimizers/parts/projector.h"

#include "kernels/random.h"

static const char *const proj_types[] = {"std", "reverse_std", "left", "right", "full", NULL};
static const char *const svd_methods[] = {"exact", "randomized", NULL};

#define OPTION(field, type) LM_OPTION(lm_projector_options, field, type)

static const lm_option projector_options[] = {
    {OPTION(opt_rank, LM_OPT_COUNT), "-1", "the projection's rank; -1 or 0 takes --rank", .min = -1,
     .shapes_result = true},
    {OPTION(update_proj_gap, LM_OPT_COUNT), "50", "updates between refreshes of the projector", .min = 1,
     .shapes_result = true},
    {OPTION(proj_type, LM_OPT_CHOICE), "std", "the side that is projected; std takes the smaller",
     .choices = proj_types, .shapes_result = true},
    {OPTION(svd_method, LM_OPT_CHOICE), "exact", "how singular vectors are found", .choices = svd_methods,
     .shapes_result = true},
    {NULL},
};

static const lm_option scale_options[] = {
    {OPTION(galore_scale, LM_OPT_REAL), "1", "multiplies the projected step", .shapes_result = true},
    {NULL},
};

lm_projector_options lm_projector_settings;
const lm_option_group lm_projector_option_group = {"GaLore, Fira, APOLLO and GoLore", projector_options,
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
static int64_t matrices_at_once(const lm_model *model) {
    return model->storage.per_layer ? 1 : lm_ceil_div(model->parameters.linear_count, model->device->comm->world_size);
}

void lm_projector_declare_svd(lm_projector *p, const lm_setup *setup, int64_t rows, int64_t cols) {
    for (int i = 0; i < p->count; i++) {
        if (lm_projector_settings.svd_method == LM_SVD_RANDOMIZED)
            lm_sketch_declare(&p->sketches[i], setup, p->bases[i], rows, cols);
        else
            lm_workspace_reserve_svd(setup->workspace, rows, cols, lm_basis_rank(p->bases[i]),
                                     matrices_at_once(setup->model));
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
            lm_svd(step->workspace, lm_basis_svd_job(p->bases[i], gradient));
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
