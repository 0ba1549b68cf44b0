/* The sampler turns logits into the next token. It applies temperature, then top-k, then top-p, in the order that
 * transformers applies them. */
#pragma once

#include "common/base/buffers.h"
#include "common/base/option.h"

typedef struct {
    int64_t max_new_tokens;
    double temperature; /* NaN means 1 with top_k or top_p, and otherwise 0. */
    int64_t top_k;      /* A value of 0 keeps all tokens. */
    double top_p;       /* A value of 1 keeps all tokens. */
} lm_sampling;

extern const lm_option lm_sampling_option_table[];

typedef struct {
    float score;
    int32_t id;
} lm_candidate;

/* This gives an id, or -1 if a logit is NaN or +inf, or none is finite. `uniform` is in [0, 1). Of equal logits the
 * lower id comes first. `candidates` is a workspace of `count` entries. */
int32_t lm_sample(const lm_sampling *sampling, const float *logits, int64_t count, double uniform,
                  lm_candidate *candidates);

/* transformers applies these penalties on repetition to a greedy choice too, and counts the prompt's ids. Zeroed
 * penalties change nothing. */
typedef struct {
    double repetition_penalty;
    int64_t no_repeat_ngram_size;
} lm_penalties;

extern const lm_option lm_penalty_option_table[];

/* This takes each penalty that no option has set from the generation_config.json in `folder`, if there is one. */
LM_CHECKED lm_status lm_penalties_complete(lm_penalties *penalties, const char *folder, lm_error *err);

/* `logits` are those of the token that follows `ids`. */
void lm_penalize(float *logits, const lm_penalties *penalties, const lm_ids *ids);
