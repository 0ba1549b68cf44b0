/* GaLore, Fira, APOLLO and GoLore project a target's gradient G[m, n] down to rank r, and their update back up. A basis
 * is r directions on one side of G. A projector is a basis on one side or on both, with the options that
 * choose them. */
#pragma once

#include "train/step/method.h"

/* A method with orthonormal bases logs the share of the gradient's energy that they keep under this name. */
#define LM_KEPT_ENERGY "kept_energy"

typedef enum { LM_LEFT, LM_RIGHT } lm_side;

static inline lm_side lm_other_side(lm_side side) {
    return side == LM_LEFT ? LM_RIGHT : LM_LEFT;
}

typedef struct {
    lm_side side;
    lm_tensor vectors; /* These are P[m, r] on the left, and Q[r, n] on the right. */
} lm_basis;

/* This returns a basis for a [rows, cols] matrix, with a shape and no memory. */
lm_basis lm_basis_shape(lm_side side, int64_t rows, int64_t cols, int64_t rank);

static inline int64_t lm_basis_rank(lm_basis basis) {
    return basis.side == LM_LEFT ? basis.vectors.cols : basis.vectors.rows;
}

/* This sets out = alpha P^T x on the left, or out = alpha x Q^T on the right. */
void lm_basis_down(lm_basis basis, lm_device *device, lm_tensor out, lm_tensor x, double alpha);
/* This sets out = alpha P x + beta out on the left, or out = alpha x Q + beta out on the right. */
void lm_basis_up(lm_basis basis, lm_device *device, lm_tensor out, lm_tensor x, double alpha, double beta);

/* This sets the basis to the leading singular vectors of x, in memory that lm_workspace_reserve_svd has reserved. */
void lm_basis_find(lm_basis basis, const lm_workspace *workspace, lm_tensor x);
/* This replaces the vectors by their QR's orthonormal factor, in memory that lm_workspace_reserve_qr has reserved. */
void lm_basis_orthonormalize(lm_basis basis, const lm_workspace *workspace);

/* A sketch is the scratch of the randomized SVD. */
typedef struct {
    lm_basis near, far; /* `near` is on the basis's side, and `far` on the other. */
} lm_sketch;

void lm_sketch_declare(lm_sketch *sketch, const lm_setup *setup, lm_basis basis, int64_t rows, int64_t cols);
/* This sets the basis to nearly the leading singular vectors of x, by the randomized SVD with subspace iteration
 * (Halko, Martinsson and Tropp, 2011). */
void lm_basis_sketch(lm_basis basis, const lm_sketch *sketch, const lm_workspace *workspace, lm_tensor x, uint64_t key);

/* This scratch serves to draw a random basis, and to carry a moment from one basis to the next. */
typedef struct {
    lm_tensor spare, old; /* These have the shape of the vectors. */
    lm_tensor square;     /* [r, r] */
} lm_basis_scratch;

void lm_basis_scratch_declare(lm_basis_scratch *scratch, const lm_setup *setup, lm_basis basis);
/* This sets the basis to the orthonormal polar factor of a standard normal matrix. */
void lm_basis_randomize(lm_basis basis, const lm_basis_scratch *scratch, const lm_workspace *workspace, uint64_t key);
/* This sets x = down(up(x)), going up by scratch->old and down by the basis. `spare` is scratch of x's shape. */
void lm_basis_carry(lm_basis basis, const lm_basis_scratch *scratch, lm_device *device, lm_tensor x, lm_tensor spare);

typedef enum {
    LM_PROJECT_STD,
    LM_PROJECT_REVERSE_STD,
    LM_PROJECT_LEFT,
    LM_PROJECT_RIGHT,
    LM_PROJECT_FULL
} lm_proj_type;

enum { LM_SVD_EXACT, LM_SVD_RANDOMIZED };

typedef struct {
    int64_t opt_rank, update_proj_gap;
    int proj_type, svd_method;
    double galore_scale;
} lm_projector_options;

extern lm_projector_options lm_projector_settings;
extern const lm_option_group lm_projector_option_group, lm_galore_scale_option_group;

typedef struct {
    lm_basis bases[2]; /* A left basis comes before a right one. */
    lm_sketch sketches[2];
    int count;
    lm_tensor reduced, direction; /* These are scratch of the projected shape. */
    lm_tensor halfway;            /* This is [r, n] scratch, for a matrix that has passed one of two bases. */
} lm_projector;

/* This returns --opt_rank, or --rank if that is not set. It serves as a method's `projection_rank`. */
int64_t lm_projector_rank(const lm_setup *setup);

/* This chooses the sides and the rank, and declares the bases and the scratch. */
void lm_projector_declare(lm_projector *projector, lm_slot *slot);
/* This declares the workspace that lm_projector_find needs for a gradient of this shape. */
void lm_projector_declare_svd(lm_projector *projector, const lm_setup *setup, int64_t rows, int64_t cols);

/* A refresh is due at a target's first step, and every --update_proj_gap steps after it. */
bool lm_projector_is_due(const lm_slot *slot, const lm_step *step);

/* This returns the key of a basis's random draws in this step. */
uint64_t lm_projector_key(uint64_t seed, const char *name, const lm_step *step, lm_basis basis);

/* This sets the bases to the leading singular vectors of the slot's gradient. */
void lm_projector_find(const lm_projector *projector, const lm_slot *slot, const lm_step *step);
/* This calls lm_projector_find on one rank, which broadcasts the bases to the others. */
void lm_projector_refresh(const lm_projector *projector, const lm_slot *slot, const lm_step *step);

/* This sets projector->reduced to the projection of the slot's gradient. */
void lm_projector_down(const lm_projector *projector, const lm_slot *slot, lm_device *device);
/* This sets out = alpha up(x) + beta out. */
void lm_projector_up(const lm_projector *projector, lm_device *device, lm_tensor out, lm_tensor x, double alpha,
                     double beta);
