/* This module says whether a run has diverged, and which of a method's settings is the best. lm-sweep and lm-eval
 * compare both ask it, so that they agree. */
#pragma once

#include "common/formats/run_record.h"

/* An outcome follows a run's metrics.jsonl. What is not known is NaN. */
typedef struct {
    double last_step;
    double chance_loss;      /* This is ln(vocabulary). */
    bool records_failure;    /* Its lm-train would write LM_DIVERGED_KEY. */
    bool has_failed;         /* It ended on values that were not finite. */
    double first_step, step; /* The lines so far cover these steps. */
    /* These are training losses. The lowest is that of the last tenth of the steps. */
    double first_loss, highest_loss, lowest_late_loss, latest_loss;
    double final_perplexity; /* This is the first validation set's, after the last step. */
} lm_outcome;

/* `settings` is the settings.json in `save_dir`. */
lm_outcome lm_outcome_start(const char *save_dir, const json_t *settings);
void lm_outcome_add_line(lm_outcome *outcome, const json_t *line, int64_t step);
/* A run has diverged if it ended on values that were not finite, or if it blew up and had not recovered by its end. */
bool lm_outcome_has_diverged(const lm_outcome *outcome);

/* A candidate is one setting of a method. The caller sets `lr`. */
typedef struct {
    double lr;
    double score;          /* It is infinite if a seed that counts has diverged, and NaN if none has a result. */
    double diverged_share; /* This is over all of its seeds that have a result. */
} lm_candidate;

/* perplexities[count, seeds] are infinite for a run that diverged, and NaN for one that has no result. A score is the
 * mean on the seeds that all candidates have, whose number this returns. With none, each counts by all of its own. */
int64_t lm_candidates_score(lm_candidate *candidates, int64_t count, const double *perplexities, int64_t seeds);
/* This returns the index of the best. */
int64_t lm_candidates_best(const lm_candidate *candidates, int64_t count);
