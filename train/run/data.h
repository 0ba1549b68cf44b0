/* A run's data is its training and validation corpora, their loaders and its tokenizer, all checked against each other.
 * No call here is collective. */
#pragma once

#include "common/data/coverage.h"
#include "common/model/scoring.h"
#include "train/run/start.h"

/* Zeroed data is closed. */
typedef struct {
    lm_corpus corpus;
    lm_loader loader;
    lm_feed feed;
    lm_scoring_data validation[LM_MAX_VAL_SETS]; /* These are in the order of the options' sets. */
    lm_coverage coverage, validation_coverage[LM_MAX_VAL_SETS];
    const lm_tokenizer_files *tokenizer;   /* Checkpoints carry this tokenizer, whose json is NULL if there is none. */
    lm_tokenizer_files combined_tokenizer; /* This is the corpus's or --tokenizer_path's, with all settings. */
} lm_train_data;

/* This opens the training data. Text, or another program's tokens, is refused with the command that converts it. */
LM_CHECKED lm_status lm_data_open_corpus(lm_train_data *data, const lm_train_options *options, const lm_start *start,
                                         lm_error *err);

/* This sets data->tokenizer from those of the corpus, of --tokenizer_path and of the start. The corpus may
 * be closed. */
LM_CHECKED lm_status lm_data_choose_tokenizer(lm_train_data *data, const lm_train_options *options,
                                              const lm_start *start, lm_error *err);

/* This resolves options->layout, and opens the loader and the validation data. The corpus must be open, and the
 * micro-batch size chosen. */
LM_CHECKED lm_status lm_data_open_loaders(lm_train_data *data, lm_train_options *options, const lm_start *start,
                                          const lm_comm *comm, int64_t vocab_size, lm_error *err);

/* --plan calls this in place of lm_data_open_loaders. It passes over data that cannot be opened, since a plan needs
 * none, and otherwise checks and logs the coverage. */
LM_CHECKED lm_status lm_data_preview(lm_train_data *data, lm_train_options *options, const lm_start *start,
                                     lm_error *err);

/* This reads the global batch that starts at this sequence. A bare .bin has no index to say what its highest id is, and
 * the wrong vocabulary shows in its first sequences. */
LM_CHECKED lm_status lm_data_try_batch(lm_train_data *data, int64_t first_sequence, int64_t sequences, lm_error *err);

/* This logs the share of each corpus's tokens that the layout uses. */
void lm_data_log_coverage(const lm_train_data *data, lm_layout layout);

void lm_data_close(lm_train_data *data);
