/* From the losses of a cutter's passages to the figures that lm-eval prints. */
#pragma once

#include <jansson.h>

#include "evaluate/scoring/cutter.h"

typedef struct {
    double loss;
    int64_t targets;
} lm_loss_sum;

/* Start from zero with the cutter set. A unit is a document, or a row where the data has no documents. */
typedef struct {
    const lm_cutter *cutter;
    lm_loss_sum total, unit;
    int64_t unit_end; /* in the corpus */
    int64_t units;
    /* Over the units, with n targets and r = loss - shift * n. The shift is the first unit's mean, so little cancels.
     */
    double shift, sum_rr, sum_rn, sum_nn;

    lm_loss_sum batch; /* of the papers' loop */
    int64_t batch_index, batches;
    double batch_means;
} lm_tally;

/* The passages come in the cutter's order. */
LM_CHECKED lm_status lm_tally_add(lm_tally *tally, const lm_passages *passages, const double *losses, lm_error *err);

/* After the last passage. A figure that the data does not give is left out. */
json_t *lm_tally_finish(lm_tally *tally);
