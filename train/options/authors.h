/* Command lines written for the trainers of APOLLO, SPAM, Stable-SPAM, LORO and GoLore, and for ReLoRA's
 * torchrun_main.py. docs/recipes.md lists them. Flags that are only another name are in translation.c. */
#pragma once

#include "train/step/optimizer.h"

typedef struct {
    const char *training_config, *model_name_or_path, *model_revision, *megatron_dataset_config, *entity;
    int64_t resume_step;
    double beta2, momentum, dampening;
    int model_type;
    bool Golore, Relora;

    int64_t loro_freq, loro_refresh_freq, cosine_restart_freq, loro_attn_rank, loro_mlp_rank;
    int loro_scope, loro_type, loro_refresh, loro_init, loro_lr_scaler, cosine_restart_warmup;
} lm_authors_options;

void lm_authors_add_options(lm_authors_options *options, lm_command *command);

/* Before the recipe is applied: reads --training_config, and names the recipe of a trainer that the flags identify. */
LM_CHECKED lm_status lm_authors_add_sources(const lm_authors_options *options, lm_command *command, lm_error *err);

struct lm_train_options;

/* Sets our own options from theirs. Each takes the source of the flag that it stands for. */
LM_CHECKED lm_status lm_authors_translate(const struct lm_train_options *options, const lm_optimizer *optimizer,
                                          lm_command *command, lm_error *err);

/* Collective. APOLLO's scripts give one folder as both --continue_from and --save_dir, in their first job too. Drops
 * the
 * --continue_from while that folder holds no model. */
void lm_authors_begin_in_place(const struct lm_train_options *options, lm_command *command, const lm_comm *comm);

void lm_authors_log_notices(const struct lm_train_options *options, const lm_command *command);
