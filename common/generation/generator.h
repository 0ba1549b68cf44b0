/* A generator continues a sequence of ids, a token at a time. Its calls are collective, since sharded weights need
 * every rank; the first rank alone has the ids, computes and draws. */
#pragma once

#include "common/generation/sampler.h"
#include "common/model/llama.h"
#include "common/text/tokenizer.h"

/* This encodes a prompt as the tokenizer encodes a document, but without the end token that some add after it. Special
 * tokens may be spelt out. A prompt without any token becomes what precedes a document: the model's start token, or
 * else its end token. */
LM_CHECKED lm_status lm_prompt_encode(lm_ids *ids, const char *prompt, const lm_tokenizer *tokenizer, int32_t eos_id,
                                      const lm_model_config *config, lm_error *err);

/* The caller sets the first group, and zeroes the rest. */
typedef struct {
    lm_model *model;
    /* The KV cache starts empty, and has the capacity for the whole sequence. Without one, each token takes a forward
     * pass over as many of the last ids as the model's sequence length allows. */
    lm_kv_cache *cache;
    lm_sampling sampling;
    lm_penalties penalties;
    uint64_t seed;
    bool ignores_eos;

    lm_ids ids; /* These are the prompt's ids, at least one, and then the new ones. */
    int64_t new_count;
    bool met_eos; /* The last of the ids is an end token. */

    lm_ids positions;
    float *logits;
    lm_candidate *candidates;
} lm_generator;

static inline bool lm_generator_is_done(const lm_generator *generator) {
    return generator->met_eos || generator->new_count == generator->sampling.max_new_tokens;
}

/* This adds one id. The status is the same on all ranks. */
LM_CHECKED lm_status lm_generator_step(lm_generator *generator, lm_error *err);

void lm_generator_free(lm_generator *generator);
