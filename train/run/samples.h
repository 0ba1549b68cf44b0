/* --prompt: what the model writes at each checkpoint. It takes none of the device's memory, since that could change
 * --batch_size auto and so the run; in place of a cache, each token has a pass over the text so far. */
#pragma once

#include "common/text/tokenizer.h"

/* Zeroed means that nothing is sampled. */
typedef struct {
    bool is_on;
    lm_tokenizer *tokenizer; /* these two on the first rank alone */
    lm_ids prompt;
} lm_samples;

struct lm_run;

/* Both are collective. A prompt that cannot be used, or a sample that fails, costs a warning and not the run. */
void lm_samples_open(struct lm_run *run);
/* Only where `is_on`. The clock is read before each token; if the run has to stop, there is no sample. */
LM_CHECKED lm_status lm_samples_take(struct lm_run *run, lm_error *err);

void lm_samples_close(lm_samples *samples);
