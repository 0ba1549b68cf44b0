/* lm-train accepts command lines that were written for the PyTorch trainers of PEP, ReLoRA, Argonne and SmolLlama.
 * lm-train --help lists their flags. */
#pragma once

#include "train/options/options.h"

void lm_translation_add_options(lm_foreign_options *options, lm_command *command);

/* This folds those flags into our own options, which alone are saved. */
LM_CHECKED lm_status lm_translation_apply(lm_train_options *options, int world_size, lm_error *err);
