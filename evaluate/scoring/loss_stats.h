/* From the losses of a loader's requests to the figures that lm-eval prints. */
#pragma once

#include <jansson.h>

#include "evaluate/scoring/eval_loader.h"

typedef struct {
    double loss;
    int64_t targets;
} lm_loss_sum;

/* Start from zero with the loader set. A unit is a document, or a sequence where the data has no documents. */
typedef struct {
    const lm_eval_loader *loader;
    lm_loss_sum total, unit;
    int64_t unit_end; /* in the corpus */
    int64_t units;
    /* Over the units, with n targets and r = loss - shift * n. The shift is the first unit's mean, so little cancels.
     */
    double shift, sum_rr, sum_rn, sum_nn;

    lm_loss_sum batch; /* of the papers' loop */
    int64_t batch_index, batches;
    double batch_means;
} lm_loss_stats;

/* The requests come in the loader's order. */
LM_CHECKED lm_status lm_loss_stats_add(lm_loss_stats *stats, const lm_eval_requests *requests, const double *losses,
                                       lm_error *err);

/* After the last request. A figure that the data does not give is left out. */
json_t *lm_loss_stats_finish(lm_loss_stats *stats);
