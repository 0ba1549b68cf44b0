/* A low-rank product as left[m, w] core[w, w] right[w, n], between orthonormal frames. There its SVD is that of the
 * small core. The restarts and LORO share this. */
#pragma once

#include "train/step/method.h"

/* All scratch. */
typedef struct {
    lm_tensor left, core, right;
    lm_tensor of_b, of_a;                /* [r, r]: the triangles of the two QR factorisations */
    lm_tensor vectors, weighted, values; /* of the core: U[w, r], S V^T [r, w] and S[1, r] */
} lm_frames;

/* Refuses a rank above a projection's smaller side, naming what `needs` that. */
LM_CHECKED lm_status lm_frames_check(const lm_model *model, const char *needs, lm_error *err);

void lm_frames_declare(lm_frames *frames, const lm_setup *setup, const lm_linear *projection, int64_t width);

/* Puts B A into the first r columns and rows, by B = Q_B R_B and A^T = Q_A R_A. The inverses of R are optional. */
void lm_frames_enter(const lm_frames *frames, const lm_workspace *workspace, lm_tensor b, lm_tensor a,
                     lm_tensor b_inverse, lm_tensor a_inverse);

/* With the product's rank-r SVD U S V^T: B = U sqrt(S) and A = sqrt(S) V^T. Where S is 0, A keeps its row, since two
 * zero factors would never get a gradient. */
void lm_frames_leave(const lm_frames *frames, const lm_workspace *workspace, lm_tensor b, lm_tensor a);
