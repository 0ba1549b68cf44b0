/* Coverage is the fraction of a corpus's tokens that a layout puts into sequences. Padding keeps only the start of a
 * long document. */
#pragma once

#include "common/data/loader.h"

typedef struct {
    double fraction;
    bool is_estimate; /* The corpus has too many documents to read all their lengths. */
} lm_coverage;

/* This reads no tokens, and at most half a MiB of offsets. `layout` must be resolved. */
LM_CHECKED lm_status lm_coverage_measure(lm_coverage *coverage, lm_corpus *corpus, lm_layout layout, int64_t max_length,
                                         lm_error *err);

/* This tells whether the layout loses so much that it has to be asked for by name. */
bool lm_loses_most_tokens(lm_layout layout, lm_coverage coverage);

/* This names the layouts to choose from. `other_choice` is empty, or a phrase such as "--stride N to ..., ". */
LM_CHECKED lm_status lm_refuse_padding(const lm_corpus *corpus, lm_coverage coverage, int64_t max_length,
                                       const char *other_choice, lm_error *err);

/* This names the option that ends an evaluation before the data ends. It is zeroed if none does. */
typedef struct {
    const char *option;
    int64_t targets;
} lm_token_limit;

/* This logs how much of the corpus is used. `subject` names what uses it, as in "the pad layout". */
void lm_coverage_log(const lm_corpus *corpus, lm_coverage coverage, const char *subject, lm_token_limit limit);
