/* The SVD of a low-rank matrix B A can be found without forming it. Written as left[m, w] core[w, w] right[w, n], with
 * orthonormal `left` and `right`, the matrix has the singular values of its small core. LORO and the restarts
 * use this. */
#pragma once

#include "train/step/method.h"

/* All of these tensors are scratch. */
typedef struct {
    lm_tensor left, core, right;
    lm_tensor r_b, r_a;                  /* These [r, r] are the triangular factors of the two QR decompositions. */
    lm_tensor vectors, weighted, values; /* These are the core's U[w, r], S V^T [r, w] and S[1, r]. */
} lm_lowrank_svd;

/* This refuses a --rank above the smaller side of any linear layer. The message says that `user` needs that. */
LM_CHECKED lm_status lm_lowrank_svd_check(const lm_model *model, const char *user, lm_error *err);

/* `width` is w, which is at least the layer's rank r. */
void lm_lowrank_svd_declare(lm_lowrank_svd *svd, const lm_setup *setup, const lm_linear *linear, int64_t width);

/* This puts B A into the first r columns of `left` and rows of `right`, by B = Q_B R_B and A^T = Q_A R_A. It also
 * writes the inverses of R_B and R_A, unless those tensors are absent. */
void lm_lowrank_svd_load(const lm_lowrank_svd *svd, const lm_workspace *workspace, lm_tensor b, lm_tensor a,
                         lm_tensor b_inverse, lm_tensor a_inverse);

/* This takes the rank-r SVD U S V^T of the matrix, and sets B = U sqrt(S) and A = sqrt(S) V^T. Where S is 0, A keeps
 * its row, since two zero factors would never get a gradient. */
void lm_lowrank_svd_split(const lm_lowrank_svd *svd, const lm_workspace *workspace, lm_tensor b, lm_tensor a);
