/* lm-train accepts command lines that were written for the trainers of APOLLO, SPAM, Stable-SPAM, LORO and GoLore, and
 * for ReLoRA's torchrun_main.py. lm-train --help lists their flags. A flag that is only another name for one of ours is
 * in translation.c. */
#pragma once

#include "train/options/options.h"

void lm_authors_add_options(lm_authors_options *options, lm_command *command);

/* This reads --training_config, and names the recipe of a trainer that the flags identify. The recipe is
 * applied later. */
LM_CHECKED lm_status lm_authors_add_sources(const lm_authors_options *options, lm_command *command, lm_error *err);

/* This sets our own options from theirs. Each takes the source of the flag that it stands for. */
LM_CHECKED lm_status lm_authors_translate(lm_train_options *options, lm_error *err);

/* APOLLO's scripts give one folder as both --continue_from and --save_dir, in their first job too. This collective call
 * drops --continue_from while that folder holds no model. */
void lm_authors_begin_in_place(lm_train_options *options, const lm_comm *comm);

void lm_authors_log_notices(const lm_train_options *options);
