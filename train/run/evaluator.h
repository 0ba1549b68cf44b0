/* The evaluator looks at the model during a run. It scores the validation data, and with --prompt it samples text at
 * each checkpoint. Every call but lm_evaluator_is_due and lm_evaluator_close is collective. */
#pragma once

#include "common/text/tokenizer.h"
#include "train/checkpoint/clock.h"
#include "train/records/metrics.h"
#include "train/run/trainer.h"

typedef struct {
    lm_trainer *trainer;
    lm_scoring_data *validation; /* [options->validation.count] */
    lm_metrics *metrics;
    lm_clock *clock;
    /* An evaluation calls this collective hook between its rounds, and ends if that fails. */
    lm_status (*between_rounds)(void *context, lm_error *err);
    void *context;
    lm_clock_poll *must_stop; /* This belongs to the evaluation that is running. */

    bool has_prompt;
    lm_tokenizer *tokenizer; /* Only rank 0 has the tokenizer and the prompt's tokens. */
    lm_ids prompt;
    bool has_diverged; /* The last validation loss was not finite. */
} lm_evaluator;

bool lm_evaluator_is_due(const lm_evaluator *evaluator);

/* If `must_stop` interrupts the evaluation, this returns LM_STOPPED and writes no line. The resumed job makes it up. */
LM_CHECKED lm_status lm_evaluator_score(lm_evaluator *evaluator, lm_clock_poll *must_stop, lm_error *err);

/* Before a job's first step, this runs --eval_at_begining, or the evaluation that a stop has cut short. */
LM_CHECKED lm_status lm_evaluator_score_at_start(lm_evaluator *evaluator, bool is_resumed, lm_error *err);

/* A prompt that cannot be used costs a warning and not the run. */
void lm_evaluator_read_prompt(lm_evaluator *evaluator, const lm_tokenizer_files *files);

/* This continues the prompt, which the evaluator must have. A sample that fails, or that a stop interrupts, costs a
 * warning. Sampling has no KV cache, and runs a forward pass over the whole text for each token, because more device
 * memory could change --batch_size auto and so the run. */
LM_CHECKED lm_status lm_evaluator_sample(lm_evaluator *evaluator, lm_error *err);

void lm_evaluator_close(lm_evaluator *evaluator);
