/* A run's evaluation: the summed loss of all targets over their count, so no batch size or rank count changes it. */
#pragma once

#include "common/model/llama.h"

enum { LM_MICRO_BATCHES_A_ROUND = 8 };

typedef struct {
    double loss, perplexity;
    int64_t tokens;           /* This counts the targets. */
    double legacy_perplexity; /* This is NaN unless the data has `legacy_rows`. */
} lm_score;

/* Zeroed, it is closed. */
typedef struct {
    lm_corpus corpus;
    lm_loader loader;
    int64_t sequences; /* These are the fewest leading ones, in file order, that hold max_tokens targets. */
    int64_t targets, max_tokens;

    /* If this is set and the layout is pad, the scoring also repeats the papers' loop with so many sequences in a
     * batch, as lm-eval --legacy_rows does. That costs less than one such batch, and a wait for each micro-batch. */
    int64_t legacy_rows;

    /* If this is set, it is asked before each round of sequences. If it is true on any rank, the scoring gives
     * LM_STOPPED. */
    bool (*gives_way)(void *context);
    /* If this is set, all ranks then call it together. It returns the same status on all, and a failure ends the
     * scoring. */
    lm_status (*before_round)(void *context, lm_error *err);
    void *context;
} lm_scoring_data;

/* This sets spec's shuffle and max_sequences itself. It reads the data once, so that bad data is named before any work.
 */
LM_CHECKED lm_status lm_scoring_data_open(lm_scoring_data *data, const char *path, lm_loader_spec spec,
                                          int64_t max_tokens, lm_error *err);
void lm_scoring_data_close(lm_scoring_data *data);

/* This call is collective, with the same status on all ranks. */
LM_CHECKED lm_status lm_score_model(lm_score *score, lm_model *model, lm_scoring_data *data, lm_error *err);
