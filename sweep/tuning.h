/* The search for a learning rate grows a logarithmic grid at the end where its best lies. Its course depends only on
 * the losses, so it is replayed from the runs' records, and has no state of its own. */
#pragma once

#include "common/base/log.h"
#include "sweep/settings.h"

typedef struct {
    double lr;
    lm_short_text text;
} lm_trial;

/* A ladder's rung k is anchor * factor^k, to three digits. */
typedef struct {
    double anchor, factor;
    int rungs; /* So many are in the grid. */
} lm_ladder;

typedef struct {
    lm_trial *trials; /* They are in ascending order. */
    int64_t count, capacity;
    lm_ladder down, up;
    /* lm_tuning_choose sets these. The perplexity is infinite if every trial has diverged. */
    int64_t best;
    double perplexity;
} lm_search;

/* The first grid is the setting's --lrs. A single value, or else the setting's own, gets a neighbour on each side. */
lm_search lm_tuning_start(const lm_setting *setting, const lm_study_options *options);

/* This finds the best trial as lm-eval compare --best does, from perplexities[count, seeds]. */
void lm_tuning_choose(lm_search *search, const double *perplexities, int64_t seeds);
bool lm_tuning_is_at_edge(const lm_search *search);

/* This adds a trial beyond the best, or returns false if that lies inside or the budget is spent. */
bool lm_tuning_extend(lm_search *search, int64_t budget);
