/* A mix decides which documents go to which dataset, how often, and at what position.
 *
 * The seed shuffles each source's documents. The first ones are held out for validation. The others go to training as
 * many whole times as the source's weight asks for, and the first of them once more for the remainder.
 * The seed then permutes all that a dataset has taken. Nothing is stored for a document: both are computed. */
#pragma once

#include "shard/survey.h"

enum { LM_MAX_EPOCHS = 1000 };

typedef struct {
    int64_t seed;
    const char *weights;
    int64_t tokens;
    double max_epochs;
    double val_share;
    int64_t val_tokens;
} lm_mix_options;

typedef enum { LM_TRAINING, LM_VALIDATION, LM_SPLITS } lm_split;

typedef struct {
    int64_t documents, tokens;
} lm_amount;

/* A contribution is what one source gives to the datasets. */
typedef struct {
    double weight; /* The weights sum to 1. */
    lm_amount taken[LM_SPLITS];
    int64_t first_item[LM_SPLITS]; /* The sources before it give this many documents. */
    int64_t passes;                /* Each pass over the source gives a document at most once. */
    bool is_shuffled;              /* It is false where all of its documents are treated alike. */
} lm_contribution;

/* A zeroed mix is empty. */
typedef struct {
    const lm_mix_options *options;
    const lm_shard_inputs *inputs;
    lm_contribution *contributions; /* [sources] */
    lm_amount total[LM_SPLITS];
} lm_mix;

/* This reads the weights, and estimates the amounts from the sources' totals alone. The caller frees `mix` in any
 * case. */
LM_CHECKED lm_status lm_mix_estimate(lm_mix *mix, const lm_mix_options *options, const lm_shard_inputs *inputs,
                                     lm_error *err);
/* This makes the amounts exact, after the survey. It reads the lengths of a source that is not taken whole. */
LM_CHECKED lm_status lm_mix_settle(lm_mix *mix, lm_error *err);
void lm_mix_free(lm_mix *mix);

/* This returns what that dataset is made from, once the mix is settled. The caller frees it. */
lm_source_files lm_mix_source_files(const lm_mix *mix, lm_split split);

/* This returns the position at which that pass puts the source's document `number`, or -1. Validation's positions
 * follow training's. */
int64_t lm_mix_position(const lm_mix *mix, int source, int64_t pass, int64_t number);
