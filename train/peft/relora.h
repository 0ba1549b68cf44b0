/* Between steps, the factors undergo ReLoRA's merges and optimizer resets, and restarts by an SVD. Each is a
 * function of the step's number, counted from the schedule's origin, so a resumed run needs no record of them. */
#pragma once

#include "train/optimizers/parts/lowrank_svd.h"
#include "train/peft/peft_options.h"

/* A zeroed lm_relora is empty. */
typedef struct {
    const lm_peft_options *options;
    const lm_optimizer *optimizer;
    lm_periods periods;
    lm_lowrank_svd *svds; /* Each linear layer has one, if there are restarts. */
    lm_tensor *draws;     /* Each slot has one, if pruning is random. */
} lm_relora;

/* These count the run so far, and are negative where there is nothing to count. */
typedef struct {
    int64_t restarts; /* These are merges or refactorisations. */
    int64_t resets;
    bool merged; /* A merge has just changed frozen weights. */
} lm_relora_counts;

/* This says whether resets treat the embedding as a whole, so that it cannot be split among the ranks. */
bool lm_relora_needs_whole_tensors(const lm_peft_options *options);

/* This comes after lm_optimizer_declare, whose workspace it shares. */
LM_CHECKED lm_status lm_relora_declare(lm_relora *relora, const lm_peft_options *options, const lm_optimizer *optimizer,
                                       lm_error *err);
void lm_relora_free(lm_relora *relora);

/* This collective call does what is due after this step. The layers keep their function. */
lm_relora_counts lm_relora_after_step(const lm_relora *relora, lm_step *step);
