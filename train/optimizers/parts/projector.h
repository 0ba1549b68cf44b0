/* Takes a target's gradient down to a low rank and a step back up, with a basis on one side or on both. */
#pragma once

#include "train/optimizers/parts/basis.h"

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
    lm_basis bases[2]; /* left before right */
    lm_sketch sketches[2];
    int count;
    lm_tensor reduced, direction; /* scratch of the projected shape */
    lm_tensor halfway;            /* scratch, between two bases */
} lm_projector;

/* Returns --opt_rank, or --rank if that is not set. */
int64_t lm_projector_rank(const lm_setup *setup);

/* Chooses the sides and the rank, and declares the bases and the scratch. */
void lm_projector_declare(lm_projector *projector, lm_slot *slot);
/* Room for lm_projector_find, in a matrix of this shape. */
void lm_projector_declare_svd(lm_projector *projector, const lm_setup *setup, int64_t rows, int64_t cols);

/* At a target's first step, and every --update_proj_gap after it. */
bool lm_projector_is_due(const lm_slot *slot, const lm_step *step);

/* The stream of a basis's draws in this update. */
uint64_t lm_projector_key(uint64_t seed, const char *name, const lm_step *step, lm_basis basis);

/* Sets the bases to the singular vectors of the slot's gradient. */
void lm_projector_find(const lm_projector *projector, const lm_slot *slot, const lm_step *step);
/* The same on one rank, for all. */
void lm_projector_refresh(const lm_projector *projector, const lm_slot *slot, const lm_step *step);

/* Sets `reduced` to the slot's gradient, projected. */
void lm_projector_down(const lm_projector *projector, const lm_slot *slot, lm_device *device);
/* out = alpha up(x) + beta out */
void lm_projector_up(const lm_projector *projector, lm_device *device, lm_tensor out, lm_tensor x, double alpha,
                     double beta);
