/* Adafactor (Shazeer and Stern, 2018) is here as the GaLore trainers call it: it takes the schedule's learning rate,
 * and does not scale it by the weight. A matrix keeps the mean square gradient of each row and of each column in place
 * of a second moment. GaLore runs the same step on its projected gradient. */
#pragma once

#include "train/optimizers/parts/moments.h"

typedef struct {
    lm_tensor row_squares, column_squares;        /* A matrix has these two. */
    lm_tensor squares;                            /* A vector has this second moment. */
    lm_tensor momentum;                           /* This is absent if --beta1 is 0. */
    lm_tensor row_factors, column_factors, total; /* These are scratch. */
} lm_adafactor;

/* This declares the state for a gradient with the shape of `like`. */
void lm_adafactor_declare(lm_adafactor *adafactor, lm_slot *slot, lm_tensor like);

/* This advances the slot's counter t and updates the state from the gradient g. It replaces g by what is to be
 * subtracted from the weight, which includes the learning rate. */
void lm_adafactor_direction(const lm_adafactor *adafactor, lm_slot *slot, const lm_step *step, lm_tensor g);

/* This takes the whole step, with decoupled weight decay. */
void lm_adafactor_update(const lm_adafactor *adafactor, lm_slot *slot, const lm_step *step);
