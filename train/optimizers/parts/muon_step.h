/* Muon and NorMuon share these parts of a target's step: its momentum, the Newton-Schulz iteration that makes that
 * nearly orthogonal in the compute type, and the learning rate. */
#pragma once

#include "train/step/method.h"

extern const lm_option_group lm_muon_option_group;

typedef struct {
    lm_tensor momentum;
    lm_tensor x, gram, polynomial, norm; /* These are scratch. */
} lm_muon;

void lm_muon_declare(lm_muon *muon, lm_slot *slot);

/* A method calls this in `precondition`. Every rank updates the momentum, and one of them runs the iteration. */
void lm_muon_orthogonalize(const lm_muon *muon, lm_slot *slot, lm_step *step);
/* This returns the orthogonalised momentum, which is kept in the gradient's memory. */
lm_tensor lm_muon_direction(const lm_slot *slot);

/* This returns what multiplies the direction: the scheduled --muon_lr, times the factor of --muon_scaling. */
double lm_muon_step_size(const lm_slot *slot, const lm_step *step);
/* This returns what multiplies the weight, 1 - lr * weight_decay with the scheduled --muon_lr. */
double lm_muon_decay(const lm_step *step);
