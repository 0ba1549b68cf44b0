/* A run's evaluation: the summed loss of all targets over their count, so no batch size or rank count changes it. */
#pragma once

#include "common/model/pass.h"

enum { LM_MICRO_BATCHES_A_ROUND = 8 };

typedef struct {
    double loss, perplexity;
    int64_t tokens; /* the targets scored */
} lm_score;

/* Zeroed means closed. */
typedef struct {
    lm_corpus corpus;
    lm_loader loader;
    int64_t rows;    /* the fewest leading ones, in file order, that hold max_tokens targets */
    int64_t targets; /* in those rows */

    /* Optional: asked before each round of rows. If it is true on any rank, the scoring gives LM_STOPPED. */
    bool (*gives_way)(void *context);
    void *context;
} lm_scoring_data;

/* Sets spec's shuffle and max_sequences itself. Reads the rows once, so that bad data is named before any work. */
LM_CHECKED lm_status lm_scoring_data_open(lm_scoring_data *data, const char *path, lm_loader_spec spec,
                                          int64_t max_tokens, lm_error *err);
void lm_scoring_data_close(lm_scoring_data *data);

/* Collective, with the same status on all ranks. */
LM_CHECKED lm_status lm_score_model(lm_score *score, lm_pass *pass, lm_scoring_data *data, lm_error *err);
