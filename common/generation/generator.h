/* Continues a sequence of ids, a token at a time. Calls are collective, since sharded weights need every rank; the
 * first rank alone has the ids, computes and draws. */
#pragma once

#include "common/base/buffers.h"
#include "common/generation/sampler.h"
#include "common/model/llama.h"

/* The caller sets the first group, and zeroes the rest. */
typedef struct {
    lm_model *model;
    /* Empty, with room for the whole sequence. Without one, each token takes a pass over as many of the last ids as a
     * row of the pass holds. */
    lm_kv_cache *cache;
    lm_sampling sampling;
    lm_penalties penalties;
    uint64_t seed;
    bool ignores_eos;

    lm_ids ids; /* the prompt, which is not empty, and then the new ones */
    int64_t new_count;
    bool met_eos; /* it is the last of the ids */

    lm_ids positions;
    float *logits;
    lm_candidate *candidates;
} lm_generator;

static inline bool lm_generator_is_done(const lm_generator *generator) {
    return generator->met_eos || generator->new_count == generator->sampling.max_new_tokens;
}

/* Adds one id. The status is the same on all ranks. */
LM_CHECKED lm_status lm_generator_step(lm_generator *generator, lm_error *err);

void lm_generator_free(lm_generator *generator);
