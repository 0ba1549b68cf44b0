/* What would make a run fit. */
#pragma once

#include "train/planning/scenario.h"

typedef struct {
    int ranks;       /* the scenario's or more; 0 if nothing helps */
    char flags[256]; /* to add to the command line */
    bool changes_result;
} lm_advice;

/* For a scenario that does not fit: the fewest flags that change the result, and among those the fewest flags. More
 * ranks are the last resort. */
lm_advice lm_advise(const lm_scenario *scenario);

/* "it would fit with --batch_size 4" */
lm_path lm_advice_text(const lm_advice *advice, const lm_scenario *scenario);
