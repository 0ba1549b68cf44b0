/* Command lines written for the PyTorch trainers of PEP, ReLoRA, Argonne and SmolLlama. docs/recipes.md lists them. */
#pragma once

#include "common/base/command.h"

/* Flags that are more than another name for one of ours. */
typedef struct {
    bool use_peft, force_keep_original;
    int64_t block_size, micro_batch_size, eval_check;
    double min_lr;
} lm_foreign_options;

void lm_translation_add_options(lm_foreign_options *options, lm_command *command);

struct lm_train_options;

/* Folds them into our own options, which alone are saved. */
LM_CHECKED lm_status lm_translate(struct lm_train_options *options, lm_command *command, int ranks, lm_error *err);
