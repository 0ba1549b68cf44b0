/* Adafactor's step, with an external rate and no scaling by the weight. A matrix keeps the mean square of each row and
 * of each column in place of a second moment. */
#pragma once

#include "train/optimizers/parts/momentum.h"

typedef struct {
    lm_tensor row_squares, column_squares; /* of a matrix */
    lm_tensor squares;                     /* of a vector */
    lm_tensor momentum;
    lm_tensor row_factors, column_factors, total; /* scratch */
} lm_factored;

void lm_factored_declare(lm_factored *factored, lm_slot *slot, lm_tensor like);

/* Advances the slot's counter t, takes in the gradient g, and leaves there what to subtract, the rate included. */
void lm_factored_direction(const lm_factored *factored, lm_slot *slot, const lm_step *step, lm_tensor g);

/* The whole step: decay, and then that. */
void lm_factored_update(const lm_factored *factored, lm_slot *slot, const lm_step *step);
