/* A few directions on one side of a matrix G[m, n], and the ways to choose them. */
#pragma once

#include "train/step/method.h"

typedef enum { LM_LEFT, LM_RIGHT } lm_side;

typedef struct {
    lm_side side;
    lm_tensor vectors; /* P[m, r] on the left, Q[r, n] on the right */
} lm_basis;

/* With no memory. */
lm_basis lm_basis_shape(lm_side side, int64_t rows, int64_t cols, int64_t rank);

static inline int64_t lm_basis_rank(lm_basis basis) {
    return basis.side == LM_LEFT ? basis.vectors.cols : basis.vectors.rows;
}

/* out = alpha P^T x, or alpha x Q^T */
void lm_basis_down(lm_basis basis, lm_device *device, lm_tensor out, lm_tensor x, double alpha);
/* out = alpha P x + beta out, or alpha x Q + beta out */
void lm_basis_up(lm_basis basis, lm_device *device, lm_tensor out, lm_tensor x, double alpha, double beta);

/* The job that sets the vectors to x's leading singular ones. */
lm_svd_job lm_basis_svd_job(lm_basis basis, lm_tensor x);

/* Scratch for the randomized SVD. */
typedef struct {
    lm_basis near, far; /* on the basis's side, and on the other */
} lm_sketch;

void lm_sketch_declare(lm_sketch *sketch, const lm_setup *setup, lm_basis basis, int64_t rows, int64_t cols);
/* Nearly the leading singular vectors of x, by subspace iteration (Halko, Martinsson and Tropp, 2011). */
void lm_basis_sketch(lm_basis basis, const lm_sketch *sketch, const lm_workspace *workspace, lm_tensor x, uint64_t key);

/* Scratch for a random basis, and for moving from one basis to the next. */
typedef struct {
    lm_tensor spare, old; /* shaped as the vectors */
    lm_tensor square;     /* [r, r] */
} lm_basis_room;

void lm_basis_room_declare(lm_basis_room *room, const lm_setup *setup, lm_basis basis);
/* The orthonormal polar factor of a standard normal matrix. */
void lm_basis_randomize(lm_basis basis, const lm_basis_room *room, const lm_workspace *workspace, uint64_t key);
/* x = down(up(x)), going up by room->old and down by the basis. `spare` is scratch of x's shape. */
void lm_basis_carry(lm_basis basis, const lm_basis_room *room, lm_device *device, lm_tensor x, lm_tensor spare);
