/* The trainer is what a training step works on: the model, the optimizer, the data parallelism between them, their
 * memory plan, and the run's progress. train/train_step.c takes the steps. */
#pragma once

#include "train/options/options.h"
#include "train/parallel/parallel.h"
#include "train/peft/relora.h"

/* A zeroed trainer is empty. A planned one must not move. */
typedef struct {
    const lm_train_options *options;
    lm_device *device;
    lm_plan plan;
    lm_param_groups groups;
    lm_model model;
    lm_shards shards;
    lm_optimizer optimizer;
    lm_relora relora;
    lm_inspector inspector;
    lm_parallel parallel;

    lm_progress_counts counts;
    lm_loss_scale loss_scale;
    int64_t last_step;
} lm_trainer;

/* This declares in trainer->plan every tensor that this rank needs for micro-batches of `capacity` tokens. It runs no
 * collective, logs nothing and allocates no device memory, so it also serves for a device that is only outlined. */
LM_CHECKED lm_status lm_trainer_plan(lm_trainer *trainer, const lm_train_options *options, lm_device *device,
                                     const lm_model_config *config, int64_t capacity, lm_error *err);

/* This runs the start-up check on the kernels that this trainer uses. The call is collective, with the same status on
 * all ranks, and comes after planning but before the plan is committed. */
LM_CHECKED lm_status lm_trainer_check_kernels(lm_trainer *trainer, lm_error *err);

/* This collective call comes once the plan is committed, and every rank has its weights and optimizer state. */
void lm_trainer_prepare(lm_trainer *trainer);

/* Under a method that has evaluation weights, this collective call puts them in the model, and a second one brings back
 * every bit of the training weights. */
void lm_trainer_swap_weights(lm_trainer *trainer);

void lm_trainer_free(lm_trainer *trainer);

static inline bool lm_trainer_is_finished(const lm_trainer *trainer) {
    return trainer->counts.step >= trainer->last_step;
}
