/* This module turns the losses of a loader's requests into the figures that lm-eval prints. */
#pragma once

#include <jansson.h>

#include "evaluate/scoring/eval_loader.h"

typedef struct {
    double loss;
    int64_t targets;
} lm_loss_sum;

/* The statistics start zeroed, with the loader set. A unit is a document, or a sequence where the data has no
 * documents. */
typedef struct {
    const lm_eval_loader *loader;
    lm_loss_sum total, unit;
    int64_t unit_end; /* The current unit ends at this token of the corpus. */
    int64_t units;
    /* The sums are over the units, each with n targets and r = loss - shift * n. The shift is the first unit's mean, so
     * little cancels. */
    double shift, sum_rr, sum_rn, sum_nn;

    lm_loss_sum batch; /* This is the current batch of the papers' loop. */
    int64_t batch_index, batches;
    double batch_means;
} lm_loss_stats;

/* The requests come in the loader's order. */
LM_CHECKED lm_status lm_loss_stats_add(lm_loss_stats *stats, const lm_eval_requests *requests, const double *losses,
                                       lm_error *err);

/* This returns the figures, once the last request is added. A figure that the data does not give is left out. */
json_t *lm_loss_stats_finish(lm_loss_stats *stats);
